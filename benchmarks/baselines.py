"""The moTuner paper's two baselines, on the evaluator interface that the Adjuster's strategies use."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from motune.search.evaluator import Errors, Evaluator, Setting, Shadow
from motune.search.state import Search


def exhaust(search: Search) -> None:
    """Run every combination. The search keeps the fastest that qualifies."""
    for setting in _combinations(search.evaluator):
        search.check(setting)


def prior_k(search: Search, knowledge: Search, share: float, random: np.random.Generator) -> None:
    """Pick at random among the fastest `share` of the settings that qualify in `knowledge`, an exhausted search.

    Its runs are the settings that it draws, without replacement, until it meets one of those.
    """
    valid = sorted((setting for setting, trial in knowledge.trials.items() if trial.is_valid), key=knowledge.seconds)
    wanted = set(valid[: math.ceil(share * len(valid))])
    settings = list(_combinations(search.evaluator))
    for index in random.permutation(len(settings)):
        search.check(settings[index])
        if settings[index] in wanted:
            return


def _combinations(evaluator: Evaluator) -> Iterator[Setting]:
    return itertools.product(*(range(len(decision.choices)) for decision in evaluator.decisions))


class Replay:
    """An evaluator that measures each setting once for many searches, and counts the runs that each asks for."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._errors: dict[Setting, Errors] = {}
        self._survey: Any = None
        self.runs = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)

    def search(self, budget: float) -> Search:
        """A new search, whose runs count from 0."""
        self.runs = 0
        return Search(self, budget)

    def survey(self, *, keep_results: bool) -> Any:
        self.runs += 1
        self._survey = self._survey or self._evaluator.survey(keep_results=True)
        return self._survey

    def shadow(self, setting: Setting, probe: int | None = None) -> Shadow:
        before = self._evaluator.runs
        shadow = self._evaluator.shadow(setting, probe)
        self.runs += self._evaluator.runs - before
        return shadow

    def errors(self, setting: Setting) -> Errors:
        self.runs += 1
        if setting not in self._errors:
            self._errors[setting] = self._evaluator.errors(setting)
        return self._errors[setting]
