"""The job of `collect`: the activations at some tokens of each item."""

from collections.abc import Iterable

from interp.backend.sites import Site, as_at
from interp.edits.coders import basis_facts, encoded_texts
from interp.engine.selection import bases_in, kind_trained_on, sites_or_kinds
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages
from interp.methods.inputs import as_items, pairs_of
from interp.methods.marking import mark_read
from interp.methods.reading.activations import ActivationReader
from interp.methods.reading.options import Collect
from interp.model import runner_of
from interp.results.files import ARRAYS


class CollectJob(Job):
    other_tables = ("norms", ARRAYS)

    def __init__(self, options: Collect) -> None:
        runner = runner_of(options.model, masked=True)
        bases = bases_in(options.basis) or None
        names = options.sites
        if names is None:
            names = kind_trained_on(runner, bases) or "resid_post"
        self.sites = sites_or_kinds(runner, names, options.layers, bases)
        self.reader = ActivationReader(self.sites, as_at(options.at), options.side, pooled=options.pool is not None)
        _require_one_basis_each(self.sites)
        self.items = self.reader.tokenise(runner, as_items(options.items))
        super().__init__(runner, pairs_of(self.items))

        self.cells = sum(map(self.reader.count_rows, self.items)) + len(self.items) * len(self.sites)
        self.arguments = {"sites": self.sites, "at": self.reader.at}
        self.facts = basis_facts(runner, encoded_texts(self.items), self.sites)
        self.marked_item = mark_read(runner, self.items[0], {self.reader.side: self.reader.positions(self.items[0])})

    def stages(self) -> Stages:
        return (yield Stage("table", self.reader.tables, self.reader.chunks(self.runner, self.items)))


def _require_one_basis_each(sites: Iterable[Site]) -> None:
    """A result names its arrays by their sites alone, so one site can have only one meaning."""
    first_sites: dict[str, Site] = {}
    for site in sites:
        name = f"{site.name}.{site.layer}"
        first = first_sites.setdefault(name, site)
        if first.basis != site.basis:
            both = "with a basis and without one" if first.basis is None or site.basis is None else "with two bases"
            raise InputError(f"{name} is given {both}, and a result has one name for both. Make a call for each.")
