"""Doing chunks: one in this process, or many on Ray workers that each load the model for themselves."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self
from unittest import mock

import torch
from cachetools import LRUCache, cached

from interp.engine.batching import in_parts
from interp.engine.runner import Runner
from interp.errors import InputError, how_to_install, warn
from interp.jobs.job import Task
from interp.loading import Recipe
from interp.results.files import Tables, joined

MOST_TRIES = 3
# From this version on, every Ray cluster asks for a token by default.
OLDEST_RAY = (2, 61)


def do_chunk(task: Task, runner: Runner, chunk: Sequence[Any]) -> Tables:
    """Give the task's tables for a chunk. If memory runs out, the chunk is done a few items at a time."""
    return joined(in_parts(partial(task, runner), runner, chunk), ())


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keep a Ray that starts in this block to this machine.

    Left alone, Ray listens on the network's address even when given 127.0.0.1, and its usage process asks
    the clouds' metadata services where it is running, even with statistics off.
    """
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _require_token() -> None:
    """Refuse to start a Ray without a token, in which any user of the machine could run code as this one."""
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    if not is_token_auth_enabled():
        raise InputError(
            "RAY_AUTH_MODE turns off Ray's token, so any user of this machine could run code in the workers. "
            "Unset that variable and start Python again, or join a cluster of your own with address=."
        )


def _private_folder() -> Path:
    """Make a folder that only this user can open. Ray opens its sockets' and logs' folders to everyone."""
    from ray._common.utils import get_default_system_temp_dir

    parent = Path(get_default_system_temp_dir()).resolve()
    parent.mkdir(parents=True, exist_ok=True)
    # The name is short, because a socket's whole path may have only about a hundred characters.
    return Path(tempfile.mkdtemp(prefix="", dir=parent))


class _Worker:
    """Lives in a process of Ray's, and loads the model at its first chunk."""

    def __init__(self, recipe: Recipe, threads: int) -> None:
        self.recipe, self.threads = recipe, threads
        self.runner: Runner | None = None

    def do(self, number: int, task: Task, chunk: Sequence[Any]) -> tuple[int, Tables, bool]:
        """Give the chunk's number, its tables, and whether this worker has just taken the place of one that died."""
        import ray

        is_replacement = False
        if self.runner is None:
            torch.set_num_threads(self.threads)
            self.runner = self.recipe.load()
            is_replacement = ray.get_runtime_context().was_current_actor_reconstructed
        return number, do_chunk(task, self.runner, chunk), is_replacement


class Workers:
    """Starts Ray at the first chunk, and on leaving stops only what it started."""

    def __init__(self, runner: Runner, count: int, address: str | None) -> None:
        self._recipe = Recipe.for_runner(runner)
        try:
            import ray
        except ImportError:
            raise InputError(f"Workers need Ray. {how_to_install('ray')}") from None
        if tuple(map(int, version("ray").split(".")[:2])) < OLDEST_RAY:
            raise InputError(
                f"Ray {version('ray')} lets anyone who can reach it run code. Workers need one that asks for a token: "
                f'pip install "ray>={OLDEST_RAY[0]}.{OLDEST_RAY[1]}".'
            )
        self._ray: Any = ray
        self._count, self._address = count, address
        self._on_cpu = self._recipe.loading["device"] == "cpu"
        self._actors: list[Any] = []
        self._started = False
        self._folder: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
        if self._started:
            self._ray.shutdown()
        # After a failure, Ray's logs stay to be read.
        if self._folder and error_type is None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _connect(self) -> None:
        if self._ray.is_initialized():
            return
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        quiet = {"logging_level": "ERROR", "log_to_driver": False}
        if self._address:
            try:
                self._ray.init(address=self._address, **quiet)
            except ConnectionError as error:
                raise InputError(f"Cannot join a Ray cluster at {self._address}: {error}") from None
        else:
            _require_token()
            self._folder = _private_folder()
            local = {"include_dashboard": False, "object_store_memory": 512 << 20, "_temp_dir": str(self._folder / "r")}
            with on_loopback():
                self._ray.init(address="local", **local, **quiet)
        self._started = True

    def _new_actor(self) -> Any:
        resources = self._ray.cluster_resources()
        gpus = 0 if self._on_cpu else resources.get("GPU", 0)
        if 0 < gpus < self._count:
            raise InputError(f"{self._count} workers need a GPU each, but there are {gpus:.0f}.")
        cpus = resources.get("CPU", 1) // self._count
        if self._address:
            # On a cluster a worker must fit one node, beside whatever else runs there.
            smallest_node = min(node["Resources"].get("CPU", 1) for node in self._ray.nodes() if node["Alive"])
            cpus = min(cpus, max(smallest_node // 2, 1))
        needs = {"num_gpus": 1, "num_cpus": 0} if gpus else {"num_cpus": cpus}
        actor = self._ray.remote(_Worker).options(**needs, max_restarts=-1, max_task_retries=MOST_TRIES - 1)
        return actor.remote(self._recipe, max(int(cpus), 1))

    def map(self, chunks: Mapping[int, tuple[Task, Sequence[Any]]]) -> Iterator[tuple[int, Tables]]:
        """Yield each chunk's number and tables as it finishes. Ray replaces a dead worker, and does its chunk again."""
        self._connect()
        while len(self._actors) < min(self._count, len(chunks)):
            self._actors.append(self._new_actor())
        # A task may hold much, such as every mean activation, so the one that is in use is sent only once.
        send = cached(LRUCache(maxsize=1), key=id)(self._ray.put)

        def submit(actor: Any, number: int) -> Any:
            task, chunk = chunks[number]
            return actor.do.remote(number, send(task), chunk)

        try:
            for number, tables, is_replacement in self._ray.util.ActorPool(self._actors).map_unordered(submit, chunks):
                if is_replacement:
                    warn("A worker died. Another has taken its place, and has done its chunk again.")
                yield number, tables
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
