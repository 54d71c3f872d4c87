"""Searches for the fastest precision levels at which a program's matrix products stay within an error budget.

`attempt.py` is the entry point, for the `adjust` pass and for tuning a command. A strategy (`strategies/`) proposes
combinations of levels, an evaluator (`evaluator.py`, `measured.py`) measures their times and errors, and `state.py`
records what was tried. The result is a plan: the chosen level of each product.
"""
