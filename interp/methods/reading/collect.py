"""What are the activations?"""

from collections.abc import Iterable
from typing import Any, Unpack

from interp.arguments import checked
from interp.backend.sites import Site, as_at
from interp.edits.coders import basis_facts, encoded_texts
from interp.edits.options import At
from interp.engine.selection import Sites, bases_in, kind_trained_on, sites_or_kinds
from interp.errors import InputError, require_choice
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.inputs import PairSource, as_items, pairs_of
from interp.methods.marking import mark_read
from interp.methods.reading.activations import ActivationReader
from interp.methods.reading.collect_result import CollectResult
from interp.model import Model, runner_of
from interp.results.files import ARRAYS, Tables


@checked()
def collect(
    model: Model,
    items: PairSource,
    sites: Sites | None = None,
    *,
    at: At = "last",
    layers: int | Iterable[int] | None = None,
    pool: str | None = None,
    side: str = "clean",
    basis: Any = None,
    **job: Unpack[JobOptions],
) -> CollectResult:
    """The activations at some tokens of each item. With `out=` they go to disk, and need not fit in memory.

    Args:
        items: texts, lists of token ids, pairs or prompts, or a file of them.
        sites: kinds of site, in each of `layers`, or single ones, such as "head.9.9". The default is "resid_post",
            or the site that the config of an autoencoder names.
        at: the tokens, as in `sweep`. The "last" of a bare text is its last token.
        pool: "mean" gives one row an item, in place of one a token.
        basis: collect its features, as in `sweep`.
    """
    runner = runner_of(model, masked=True)
    if pool is not None:
        require_choice("pool", pool, ("mean",))
    bases = bases_in(basis) or None
    if sites is None:
        sites = kind_trained_on(runner, bases) or "resid_post"
    reading = ActivationReader(sites_or_kinds(runner, sites, layers, bases), as_at(at), side, pool is not None)
    _require_one_basis_each(reading.sites)
    read = reading.tokenise(runner, as_items(items))

    def work(job: Job) -> Tables:
        return job.map("table", reading.tables, reading.chunks(runner, read))

    arguments = {"sites": reading.sites, "at": reading.at, "pool": pool, "side": side}
    cells = sum(map(reading.count_rows, read)) + len(read) * len(reading.sites)
    shown = mark_read(runner, read[0], {side: reading.positions(read[0])})
    return run_job(
        CollectResult,
        "collect",
        runner,
        pairs_of(read),
        arguments,
        cells,
        work,
        job,
        ["norms", ARRAYS],
        shown=shown,
        **basis_facts(runner, encoded_texts(read), reading.sites),
    )


def _require_one_basis_each(sites: Iterable[Site]) -> None:
    """A result names its arrays by their sites alone, so one site can have only one meaning."""
    bases: dict[str, Any] = {}
    for site in sites:
        place = f"{site.name}.{site.layer}"
        if (first := bases.setdefault(place, site.basis)) != site.basis:
            both = "with a basis and without one" if first is None or site.basis is None else "with two bases"
            raise InputError(f"{place} is given {both}, and a result has one name for both. Make a call for each.")
