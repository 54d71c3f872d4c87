"""The errors that a user can cause. Each message gives the place, the cause and the way out."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np


class MotuneError(Exception):
    """The base of every error that a user can cause."""


class MotuneWarning(UserWarning):
    """A tuned program meets calls unlike its samples, and is slow or may be inaccurate on them."""


class IRError(MotuneError):
    """A graph, or its text, breaks a rule of the IR."""


class TraceError(MotuneError):
    """A Python function does something that cannot be captured as a graph."""

    @property
    def cause(self) -> str:
        """Without the quoted line."""
        return str(self).partition("\n")[0]


class OperandError(TraceError):
    """NumPy itself would refuse the operands of a traced call."""


class StateError(TraceError):
    """A Python function's result depends on its earlier calls, or on the time."""


class ArgumentError(MotuneError):
    """An argument, a sample or an option is not one that motune can take."""


class SizeError(ArgumentError):
    """A call's sizes break a condition of the code that was compiled for them."""


class UnknownNameError(ArgumentError):
    """There is no pass, level or strategy of some name. A plug-in that defines it may not have been imported."""


class BudgetError(MotuneError):
    """No plan meets the error budget."""


class TargetError(MotuneError):
    """The target CPU is unknown, or its code cannot run on this machine."""


class ExportError(MotuneError):
    """A program cannot be linked or written as native code."""


class CommandError(MotuneError):
    """A command fails or hangs, calls no BLAS, or gives no result that can be compared."""


class OutOfMemoryError(MotuneError, MemoryError):
    """An allocation failed."""


class TemporaryFolderError(MotuneError):
    """The temporary folder cannot hold what a search keeps there."""


class CheckError(MotuneError):
    """A program's data fails a check as it runs."""


class BranchError(CheckError):
    """The data takes a branch that the trace did not."""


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
    """The guard stopped a call, and no argument has changed. A `Tuned` then starts again at full precision."""


#: By the kind of check. Where NumPy would have raised an error, each is also of that type.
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
    return UnknownNameError(f"there is no {kind} {name!r}; choose from {', '.join(known)}, or load its plug-in")


def out_of_memory(error: MemoryError, task: str) -> OutOfMemoryError:
    """`task` goes on from "to". NumPy's error has the size that it asked for, and Python's own has none."""
    if isinstance(error, OutOfMemoryError):
        return error
    size = f" ({error})" if str(error) else ""
    return OutOfMemoryError(f"there is not enough memory to {task}{size}; free some, or use smaller arrays")


@contextlib.contextmanager
def needing_memory(task: str) -> Iterator[None]:
    """Turns a failed allocation into an `OutOfMemoryError`, even one that was reported as an error at some line."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(error, task) from None
    except MotuneError as error:
        if isinstance(error.__context__, MemoryError):
            raise OutOfMemoryError(f"{out_of_memory(error.__context__, task)}\n{error}") from None
        raise
