"""Two simulated devices, "sim:0" and "sim:1". Importing this changes torch for good, so only a subprocess does.

Their tensors wrap CPU values, and refuse what a real accelerator refuses: mixed devices, float64 and `.numpy()`.
"""

from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_module = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 2,
    current_device=lambda: 0,
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.bfloat16],
)
_setup_privateuseone_for_python_backend("sim", _module)
torch.accelerator.empty_cache = lambda: None
# Autograd would start a thread for each device, and knows of only one.
torch.autograd._engine_run_backward = torch.autograd.set_multithreading_enabled(False)(
    torch.autograd._engine_run_backward
)
# As on CUDA, the indices of these may stay on the host.
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


class Simulated(torch.Tensor):
    @staticmethod
    def __new__(cls, values, device):
        if values.dtype == torch.float64:
            raise TypeError("The simulated device has no float64.")
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=torch.device("sim", device.index or 0),
        )
        self.held = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"Simulated({self.held}, {self.device})"

    def tolist(self):
        return self.held.tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def __tensor_flatten__(self):
        return ["held"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, size, stride):
        return Simulated(inner["held"], device)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return return_and_correct_aliasing(op, args, kwargs or {}, _on_the_cpu(op, *args, **kwargs or {}))


def _on_the_cpu(op, /, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    indices = {id(x) for x in args[1] if x is not None and x.is_cpu} if op in INDEXING else ()
    devices = {x.device for x in tensors if id(x) not in indices and (x.ndim or not x.is_cpu)}
    if len(devices) > 1 and op is not aten.copy_.default:
        raise RuntimeError(f"{op} was given tensors on several devices: {sorted(map(str, devices))}.")
    target = kwargs.get("device") or (args[0].device if op is aten.copy_.default else devices.pop())
    args, kwargs = tree_map_only(Simulated, lambda x: x.held, (args, kwargs))
    if op is aten.histc.default:
        # Only the CPU's cannot count integers.
        args = args[0].float(), *args[1:]
    out = op(*args, **kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
    return out if target.type == "cpu" else tree_map_only(torch.Tensor, lambda x: Simulated(x, target), out)


def _copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
for _op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
):
    _library.impl(_op, partial(_on_the_cpu, _op), "PrivateUse1")
