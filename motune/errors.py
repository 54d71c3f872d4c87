"""The errors that a user can cause. Each message gives the place, the cause and the way out."""


class MotuneError(Exception):
    """The base of every error that a user can cause."""


class IRError(MotuneError):
    """A graph, or its text, breaks a rule of the IR."""


class TraceError(MotuneError):
    """A Python function does something that cannot be captured as a graph."""


class ArgumentError(MotuneError):
    """An argument, a sample or an option is not one that motune can take."""


class BudgetError(MotuneError):
    """No plan meets the error budget."""


class TargetError(MotuneError):
    """The target CPU is unknown, or its code cannot run on this machine."""


class ExportError(MotuneError):
    """A program cannot be linked or written as native code."""
