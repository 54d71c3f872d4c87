"""motune makes matrix-heavy NumPy programs as fast as their error budget allows."""

from importlib.metadata import version as _version

import motune.system  # noqa: F401  It refuses an unsupported system before anything else can fail there.
from motune.api import compile, load, parse, related, trace, tune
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
    "compile",
    "load",
    "parse",
    "related",
    "trace",
    "tune",
]
__version__ = _version("motune")
