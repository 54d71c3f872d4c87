"""motune makes matrix-heavy NumPy programs as fast as their error budget allows.

It is a mixed-precision compiler: it runs each matrix product at the fastest precision that keeps the outputs within the
budget. This module re-exports the public interface, and `tune` is the place to start.
"""

from importlib.metadata import version as _version

import motune.system  # noqa: F401  It refuses an unsupported system before anything else can fail there.
from motune.api import compile, load, parse, related, trace, tune, tune_command
from motune.commands.tuned import TunedCommand
from motune.errors import MotuneError, MotuneWarning
from motune.ir.graph import Graph
from motune.report import Report
from motune.search.metrics import Outcome
from motune.tuned import Tuned

__all__ = [
    "Graph",
    "MotuneError",
    "MotuneWarning",
    "Outcome",
    "Report",
    "Tuned",
    "TunedCommand",
    "compile",
    "load",
    "parse",
    "related",
    "trace",
    "tune",
    "tune_command",
]
__version__ = _version("motune")
