"""Defines the exceptions that a user can cause, and helpers that build the common errors.

By convention, each message says where the problem is, what caused it and how to fix it.
"""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np


class MotuneError(Exception):
    """The base of every error that a user can cause."""


class MotuneWarning(UserWarning):
    """A tuned program is getting calls unlike its tuning samples, and may be slow or inaccurate on them."""


class IRError(MotuneError):
    """A graph, or its text, breaks a rule of the IR."""


class TraceError(MotuneError):
    """A Python function does something that cannot be captured as a graph."""

    @property
    def cause(self) -> str:
        """The message's first line, without the quoted source line that follows it."""
        return str(self).partition("\n")[0]


class OperandError(TraceError):
    """NumPy itself would refuse the operands of a traced call."""


class StateError(TraceError):
    """A Python function's result depends on its earlier calls, or on the time."""


class ArgumentError(MotuneError):
    """An argument, a sample or an option is not one that motune can take."""


class SizeError(ArgumentError):
    """A call's array sizes or ints violate an assumption of the compiled code that was chosen for it."""


class UnknownNameError(ArgumentError):
    """No pass, precision level or search strategy has the given name. Its plug-in may not have been imported."""


class BudgetError(MotuneError):
    """No choice of precisions meets the error budget."""


class TargetError(MotuneError):
    """The target CPU is unknown, or its code cannot run on this machine."""


class ExportError(MotuneError):
    """A program cannot be linked or written as native code."""


class CommandError(MotuneError):
    """An external program that is being tuned or run fails, hangs, calls no BLAS, or gives no comparable result."""


class OutOfMemoryError(MotuneError, MemoryError):
    """An allocation failed."""


class TemporaryFolderError(MotuneError):
    """motune cannot write the files that it needs in the temporary folder."""


class CheckError(MotuneError):
    """The base of the errors that a compiled program raises when its data fails a run-time check."""


class BranchError(CheckError):
    """The data takes a control-flow path that was not recorded when the function was traced."""


class OutOfRangeError(CheckError, IndexError):
    """An index is out of range."""


class LinAlgError(CheckError, np.linalg.LinAlgError):
    """A matrix is singular or indefinite."""


class BadValueError(CheckError, ValueError):
    """An array holds a value that a function does not take."""


class DivisionError(CheckError, ZeroDivisionError):
    """A Python number is divided by zero."""


class TooLargeError(CheckError, OverflowError):
    """A result is too large for a Python float."""


class GuardAlarm(CheckError):
    """The guard, the run-time accuracy check, stopped a call before any argument changed.

    A `Tuned` catches this, and runs the call again at full precision.
    """


#: The exception for each `kind` of the IR's check op. Where NumPy would raise an error, it also has that error's type.
CHECK_ERRORS: dict[str, type[CheckError]] = {
    "branch": BranchError,
    "guard": GuardAlarm,
    "index": OutOfRangeError,
    "linalg": LinAlgError,
    "overflow": TooLargeError,
    "value": BadValueError,
    "zero": DivisionError,
}


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UnknownNameError:
    """Returns the error for an unknown name. `kind` says what was looked up, such as "level"."""
    return UnknownNameError(f"there is no {kind} {name!r}; choose from {', '.join(known)}, or load its plug-in")


def out_of_memory(error: MemoryError, task: str) -> OutOfMemoryError:
    """Converts a `MemoryError` to an `OutOfMemoryError` that says "there is not enough memory to <task>".

    The message includes the original error's text, in which NumPy gives the requested size.
    """
    if isinstance(error, OutOfMemoryError):
        return error
    size = f" ({error})" if str(error) else ""
    return OutOfMemoryError(f"there is not enough memory to {task}{size}; free some, or use smaller arrays")


@contextlib.contextmanager
def needing_memory(task: str) -> Iterator[None]:
    """Turns a failed allocation in the block into an `OutOfMemoryError`, even one wrapped in another `MotuneError`."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(error, task) from None
    except MotuneError as error:
        if isinstance(error.__context__, MemoryError):
            raise OutOfMemoryError(f"{out_of_memory(error.__context__, task)}\n{error}") from None
        raise
