"""Tries schedules for loops and refinement for solves, after a strategy has settled the sites' levels.

Both change how many turns a program takes, so their times do not add up as those of levels do. Each is verified and
raced as a whole program.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from motune.errors import CheckError
from motune.guard.observation import Tolerance
from motune.ir.analysis.corrections import Correctable, correctables
from motune.ir.control import Loop
from motune.ir.graph import Graph
from motune.ir.plan import SCHEDULE, Choice, Plan
from motune.levels import level_named
from motune.search.candidates import Candidate
from motune.search.environment import Environment
from motune.search.evaluator import Setting
from motune.search.measured import MeasuredEvaluator
from motune.search.metrics import Sample, relative_error
from motune.search.state import Search, Trial

#: From the most accurate, the best level for each instruction. Those are tried that the part's sites are offered.
_LEVELS = ("fp32", "int16", "int8r", "int7r")
_LEAST_GAIN = 1.03
#: An iteration corrects itself if it ends with at most this share of its first level's error, or with at most this many
#: times what its stopping test leaves open.
_FORGOTTEN, _SLACKS = 1e-2, 10


class Corrections:
    def __init__(
        self, search: Search, evaluator: MeasuredEvaluator, context: Environment, pinned: Collection[int]
    ) -> None:
        self._search, self._evaluator, self._context, self._pinned = search, evaluator, context, pinned
        self._indices = {site.key: index for index, site in enumerate(evaluator.sites)}

    def improve(self, best: Trial, graph: Graph, samples: Sequence[Sample]) -> Trial:
        """The evaluator keeps the corrections that win, and adds them to each later plan."""
        evaluator, taken = self._evaluator, set[int]()
        if any(isinstance(op.operator, Loop) for op in graph.walk()):
            best = self._in_float32(best)
        parts = {part: (x.graph or graph, x) for x in reversed(samples) for part in correctables(x.graph or graph)}
        for part, (own_graph, sample) in parts.items():
            members, others = {self._indices[key] for key in part.sites if key in self._indices}, evaluator.corrections
            if not members or members & taken or any(evaluator.sites[x].id in self._pinned for x in members):
                continue
            setting = self._exact_in(best.setting, part, members)
            for name in self._choices(part, members, best.setting):
                before, incumbent = evaluator.corrections, evaluator.plan(best.setting)
                evaluator.corrections = (*others, Choice(part.kind, part.key, name))
                trial = None
                try:
                    plan = evaluator.plan(setting)
                    if part.kind != SCHEDULE or self._corrects_itself(own_graph, sample, Plan(plan.choices[-1:])):
                        trial = self._if_better(setting, plan, incumbent)
                finally:
                    evaluator.corrections = evaluator.corrections if trial else before
                if trial:
                    best, taken = trial, taken | members
                elif not any(best.setting[member] for member in members):
                    break
        return best

    def _in_float32(self, best: Trial) -> Trial:
        """A product with a vector gains from fp32 only if its matrix is stored so, which no single decision shows."""
        evaluator = self._evaluator
        pairs = zip(evaluator.decisions, best.setting, strict=True)
        setting = tuple(
            x.choices.index("fp32") if "fp32" in x.choices and not choice else choice for x, choice in pairs
        )
        if setting in self._search.trials or not (plan := evaluator.plan(setting)).is_narrowed:
            return best
        return self._if_better(setting, plan, evaluator.plan(best.setting)) or best

    def _exact_in(self, setting: Setting, part: Correctable, members: set[int]) -> Setting:
        """With its sites at their own level, and float64 storage. No residual shows an error in a solve's input."""
        exact = members if part.kind == SCHEDULE else self._search.with_related(members)
        count = len(self._evaluator.sites)
        return tuple(0 if index in exact or index >= count else choice for index, choice in enumerate(setting))

    def _choices(self, part: Correctable, members: set[int], setting: Setting) -> Iterator[str]:
        """A level is worth trying if some site of the part now runs at a more accurate one."""
        decisions = [(self._evaluator.decisions[member].choices, setting[member]) for member in members]
        offered = [name for name in _LEVELS if any(name in choices[1:] for choices, _ in decisions)]
        finest = min(level_named(choices[choice]).nominal_error for choices, choice in decisions)
        names = (
            itertools.accumulate(offered, lambda later, name: f"{name},{later}") if part.kind == SCHEDULE else offered
        )
        return (name for name, level in zip(names, offered, strict=True) if level_named(level).nominal_error > finest)

    def _corrects_itself(self, graph: Graph, sample: Sample, plan: Plan) -> bool:
        """The guard takes a schedule to leave no trace of its low levels, so being within the budget is not enough."""
        self._evaluator.runs += 1
        try:
            outputs, observation = Candidate(graph, plan, self._context).run(sample.arrays, 0, Tolerance())
        except CheckError:
            return False
        assert observation
        allowed = _FORGOTTEN * level_named(plan.choices[0].name.partition(",")[0]).nominal_error
        rows = zip(sample.reference, outputs, observation.relative, strict=True)
        return all(relative_error(x, y) <= max(allowed, _SLACKS * predicted) for x, y, predicted in rows)

    def _if_better(self, setting: Setting, plan: Plan, incumbent: Plan) -> Trial | None:
        errors = self._evaluator.errors(setting)
        if errors.failed_check or not all(x <= self._search.budget for x in (*errors.measured, *errors.bounds)):
            return None
        ours, theirs = self._evaluator.race([plan, incumbent])
        return Trial(setting, errors, ()) if ours * _LEAST_GAIN < theirs else None


def describe_correction(choice: Choice) -> str:
    if choice.kind == SCHEDULE:
        return f"its loop runs at {', then '.join(choice.name.split(','))}, and ends at its own precision"
    return f"its solve factorises at {choice.name}, and refines the solution at its own precision"
