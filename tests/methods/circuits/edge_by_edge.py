"""A circuit run the slow way: each receiver's input is summed sender by sender, and given a whole pass of its own."""

import torch

from tests import loops, tiny


def _forward(family, ids, carried):
    """`carried(sender, receiver, written)` is what an edge carries. Gives what each sender wrote, and the logits."""
    network = tiny.original(family)[0]
    written, biases = {"embed": loops.activation(family, ids, "resid_pre", 0)}, 0

    def stream(receiver, senders):
        total = biases + sum(carried(sender, receiver, written[sender]) for sender in senders)
        return lambda _: total

    for layer in range(3):
        before, projected = list(written), {}
        for site in "qkv":
            units = range(loops.activation(family, ids, site, layer).shape[1])
            inputs = [{("resid_pre", layer): stream(f"{site}.{layer}.{unit}", before)} for unit in units]
            heads = torch.stack([loops.activation(family, ids, site, layer, inputs[n])[:, n] for n in units], dim=1)
            projected[site, layer] = lambda _, heads=heads: heads
        is_parallel = getattr(network.config, "use_parallel_residual", False)
        mlp_input = {("resid_pre", layer): stream(f"mlp.{layer}", before)} if is_parallel else None
        z, out = loops.activation(family, ids, "head", layer, projected), loops.parts(network, layer)["head"]
        bias = out(torch.zeros(1, 32))
        written |= {f"head.{layer}.{n}": out((z * torch.eye(4)[n, :, None]).flatten(1)) - bias for n in range(4)}
        biases = biases + bias
        mlp_input = mlp_input or {("resid_mid", layer): stream(f"mlp.{layer}", written)}
        written[f"mlp.{layer}"] = loops.activation(family, ids, "mlp_out", layer, mlp_input)
    return written, loops.logits(family, ids, {("resid_post", 2): stream("logits", written)})


def metric_and_kl(family, pair, is_kept):
    """`is_kept(sender, receiver, position)`. Answer and foil are one token each."""
    clean, corrupt = (loops.encode(family, text) for text in (pair.clean, pair.corrupt))
    others, _ = _forward(family, corrupt, lambda sender, receiver, sent: sent)
    partners = loops.partners(clean, corrupt)

    def carried(sender, receiver, sent):
        cut = {at: source for at, source in partners.items() if not is_kept(sender, receiver, at)}
        return loops.putting(others[sender], cut)(sent)

    found = _forward(family, clean, carried)[1][-1].log_softmax(-1)
    whole = loops.logits(family, clean)[-1].log_softmax(-1)
    answer, foil = (loops.encode(family, f"{pair.clean} {word}")[-1] for word in (pair.answer, pair.foil))
    return (found[answer] - found[foil]).item(), (whole.exp() * (whole - found)).sum().item()


def gradient_scores(family, pair):
    """By (sender, receiver): the slope of the metric as the edge carries more of its clean minus its corrupt value."""
    clean, corrupt = (loops.encode(family, text) for text in (pair.clean, pair.corrupt))
    others, _ = _forward(family, corrupt, lambda sender, receiver, sent: sent)
    partners, extras = loops.partners(clean, corrupt), {}

    def carried(sender, receiver, sent):
        extras[sender, receiver] = torch.zeros((), requires_grad=True)
        return sent + extras[sender, receiver] * (sent - loops.putting(others[sender], partners)(sent)).detach()

    logits = _forward(family, clean, carried)[1][-1]
    answer, foil = (loops.encode(family, f"{pair.clean} {word}")[-1] for word in (pair.answer, pair.foil))
    slopes = torch.autograd.grad(logits[answer] - logits[foil], list(extras.values()))
    return {edge: slope.item() for edge, slope in zip(extras, slopes, strict=True)}
