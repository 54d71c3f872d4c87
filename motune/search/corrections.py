"""Tries to speed up loops and linear solves by running them at a low precision, and then correcting the error.

There are two kinds of *correction*. A *schedule* runs a converging loop at low precision levels first, and finishes at
the program's original precision. *Refinement* factorises a solve at a low level and applies iterative refinement. A
*part* is a loop or a solve that can take a correction. A level's *nominal error* is its typical relative error in one
product.

The `adjust` pass calls this after a search has chosen a level for each *site* (matrix product). That result is a
*setting*, a tuple of choice indices: one per site, and then any for the type in which values are stored. Index 0 is the
original precision. Corrections change trip counts, so their times cannot be added up site by site. Each correction is
therefore verified and timed as a whole program.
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

#: The levels to try, from the most accurate: the best level for each kind of multiply instruction. A level is skipped
#: unless it is among the choices of some site in the part.
_LEVELS = ("fp32", "int16", "int8r", "int7r")
#: A change is kept only if it makes whole calls this many times as fast.
_LEAST_GAIN = 1.03
#: A loop corrects itself if its final error is at most `_LEFTOVER_SHARE` of its first level's nominal error, or at most
#: `_STOPPING_SLACK` times the error that its stopping test allows.
_LEFTOVER_SHARE, _STOPPING_SLACK = 1e-2, 10


class Corrections:
    """A greedy search over a program's corrections. Loops and solves with a `pinned` site id are left alone."""

    def __init__(
        self, search: Search, evaluator: MeasuredEvaluator, context: Environment, pinned: Collection[int]
    ) -> None:
        self._search, self._evaluator, self._context, self._pinned = search, evaluator, context, pinned
        self._indices = {site.key: index for index, site in enumerate(evaluator.sites)}

    def improve(self, best: Trial, graph: Graph, samples: Sequence[Sample]) -> Trial:
        """Tries corrections on each eligible loop or solve in turn, and returns the best trial (a verified setting).

        The corrections that win stay in `evaluator.corrections`, which the evaluator adds to each later plan.
        """
        evaluator, taken = self._evaluator, set[int]()
        if any(isinstance(op.operator, Loop) for op in graph.walk()):
            best = self._in_float32(best)
        # Maps each part to the first sample whose graph contains it, and to that graph.
        parts = {part: (x.graph or graph, x) for x in reversed(samples) for part in correctables(x.graph or graph)}
        for part, (own_graph, sample) in parts.items():
            members, others = {self._indices[key] for key in part.sites if key in self._indices}, evaluator.corrections
            # `members` are the part's sites. `taken` are the sites of parts that already have a correction.
            if not members or members & taken or any(evaluator.sites[x].id in self._pinned for x in members):
                continue
            setting = self._at_own_precision(best.setting, part, members)
            for name in self._choices(part, members, best.setting):
                before, incumbent = evaluator.corrections, evaluator.plan(best.setting)
                evaluator.corrections = (*others, Choice(part.kind, part.key, name))
                trial = None
                try:
                    plan = evaluator.plan(setting)
                    # The plan's last choice is the new schedule, which is first tested with no other choice.
                    if part.kind != SCHEDULE or self._corrects_itself(own_graph, sample, Plan(plan.choices[-1:])):
                        trial = self._if_better(setting, plan, incumbent)
                finally:
                    evaluator.corrections = evaluator.corrections if trial else before
                if trial:
                    best, taken = trial, taken | members
                elif not any(best.setting[member] for member in members):
                    # This correction lost to running the whole part at full precision, so lower levels are not tried.
                    break
        return best

    def _in_float32(self, best: Trial) -> Trial:
        """Tries fp32 storage together with fp32 for all sites that are still at choice 0. Returns the better trial.

        A matrix-vector product gains from fp32 only if its matrix is also stored in float32. A search that changes one
        choice at a time cannot see that gain.
        """
        evaluator = self._evaluator
        pairs = zip(evaluator.decisions, best.setting, strict=True)
        setting = tuple(
            x.choices.index("fp32") if "fp32" in x.choices and not choice else choice for x, choice in pairs
        )
        if setting in self._search.trials or not (plan := evaluator.plan(setting)).is_narrowed:
            return best
        return self._if_better(setting, plan, evaluator.plan(best.setting)) or best

    def _at_own_precision(self, setting: Setting, part: Correctable, members: set[int]) -> Setting:
        """Returns the setting with the part's sites, `members`, at their original precision, and with float64 storage.

        For a solve, the sites that feed it are reset too, since no residual shows an error in the solve's input.
        """
        exact = members if part.kind == SCHEDULE else self._search.with_related(members)
        count = len(self._evaluator.sites)
        return tuple(0 if index in exact or index >= count else choice for index, choice in enumerate(setting))

    def _choices(self, part: Correctable, members: set[int], setting: Setting) -> Iterator[str]:
        """Yields the corrections to try on a part: a level for a solve, or a list such as `int16,fp32` for a loop.

        Each schedule adds one lower level in front: `fp32`, then `int16,fp32`, and so on. A correction is yielded only
        if its lowest level is less accurate than the level of some site of the part under `setting`.
        """
        decisions = [(self._evaluator.decisions[member].choices, setting[member]) for member in members]
        offered = [name for name in _LEVELS if any(name in choices[1:] for choices, _ in decisions)]
        finest = min(level_named(choices[choice]).nominal_error for choices, choice in decisions)
        names = (
            itertools.accumulate(offered, lambda later, name: f"{name},{later}") if part.kind == SCHEDULE else offered
        )
        return (name for name, level in zip(names, offered, strict=True) if level_named(level).nominal_error > finest)

    def _corrects_itself(self, graph: Graph, sample: Sample, plan: Plan) -> bool:
        """Runs a schedule on one sample, and returns whether the error of its low levels is gone from the outputs.

        Being within the budget is not enough: the tuned program's run-time error check (the guard) assumes that a
        schedule leaves no such error.
        """
        self._evaluator.runs += 1
        try:
            outputs, observation = Candidate(graph, plan, self._context).run(sample.arrays, 0, Tolerance())
        except CheckError:
            return False
        assert observation
        allowed = _LEFTOVER_SHARE * level_named(plan.choices[0].name.partition(",")[0]).nominal_error
        rows = zip(sample.reference, outputs, observation.relative, strict=True)
        return all(relative_error(x, y) <= max(allowed, _STOPPING_SLACK * predicted) for x, y, predicted in rows)

    def _if_better(self, setting: Setting, plan: Plan, incumbent: Plan) -> Trial | None:
        """Returns the setting's trial if it is within the budget and `plan` is faster than `incumbent`, else None."""
        errors = self._evaluator.errors(setting)
        if errors.failed_check or not all(x <= self._search.budget for x in (*errors.measured, *errors.bounds)):
            return None
        ours, theirs = self._evaluator.race([plan, incumbent])
        return Trial(setting, errors, ()) if ours * _LEAST_GAIN < theirs else None


def describe_correction(choice: Choice) -> str:
    """Returns the report's description of a schedule or a refinement, as a remark on one of its sites."""
    if choice.kind == SCHEDULE:
        return f"its loop runs at {', then '.join(choice.name.split(','))}, and ends at its own precision"
    return f"its solve factorises at {choice.name}, and refines the solution at its own precision"
