"""An evaluator that reads times and errors from a table, and adds errors in quadrature along the data edges."""

import itertools
import math
from dataclasses import dataclass, field

import networkx as nx

from motune.ir.plan import LEVEL
from motune.search.evaluator import Cost, Decision, Errors, Shadow
from motune.search.state import Search, changed


@dataclass
class Row:
    """One site: its time and error at each level, and how much its error grows on the way to the outputs."""

    seconds: tuple = (4.0, 2.0, 1.0)
    errors: tuple = (0.0, 3e-4, 1e-2)
    gain: float = 1.0
    #: The gain that the error model would predict.
    rating: float | None = None


@dataclass
class CostTable:
    rows: list
    edges: list = field(default_factory=list)
    #: Changes an output's error, given the setting and the error in quadrature.
    distort: object = None
    runs: int = 0
    output_checks: int = 0

    def __post_init__(self):
        self.flow = nx.DiGraph(self.edges)
        self.flow.add_nodes_from(range(len(self.rows)))
        self.outputs = [site for site in range(len(self.rows)) if not self.flow.out_degree(site)]
        self.costs = [[Cost(seconds, 0.05 * seconds) for seconds in row.seconds] for row in self.rows]
        names = ("exact", "middle", "rough")
        self.decisions = [Decision(LEVEL, str(site), names) for site in range(len(self.rows))]

    @property
    def gains(self):
        return [row.rating for row in self.rows]

    def rule_out_hopeless(self):
        pass

    def related(self, decision):
        return nx.ancestors(self.flow, decision)

    def feeding(self, output):
        return self.related(self.outputs[output]) | {self.outputs[output]}

    def survey(self, *, keep_results):
        self.runs += 1
        return [row.errors for row in self.rows]

    def shadow(self, setting, probe=None):
        self.runs += 1
        choices = () if probe is None else range(3)
        probed = [self.at_site(changed(setting, probe, choice), probe) for choice in choices]
        return Shadow([self.at_site(setting, site) for site in range(len(setting))], probed)

    def errors(self, setting):
        self.runs += 1
        self.output_checks += 1
        return Errors(self.at_outputs(setting), self.at_outputs(setting))

    rough_errors = errors

    def at_site(self, setting, site):
        return math.hypot(*(self.rows[s].errors[setting[s]] for s in self.related(site) | {site}))

    def at_outputs(self, setting):
        errors = (
            math.hypot(*(self.rows[s].gain * self.rows[s].errors[setting[s]] for s in self.feeding(output)))
            for output in range(len(self.outputs))
        )
        return tuple(self.distort(setting, error) if self.distort else error for error in errors)

    def seconds(self, setting):
        return sum(row.seconds[choice] for row, choice in zip(self.rows, setting, strict=True))

    def exhaustive_seconds(self, budget):
        settings = sorted(itertools.product(range(3), repeat=len(self.rows)), key=self.seconds)
        return self.seconds(next(s for s in settings if max(self.at_outputs(s)) <= budget))

    def search(self, strategy, budget):
        search = Search(self, budget)
        strategy(search)
        return search


def chain(count):
    return list(itertools.pairwise(range(count)))
