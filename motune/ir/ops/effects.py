"""Operators that can end a call with an error: run-time checks, and calls back into NumPy or SciPy."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from motune.errors import CHECK_ERRORS, BranchError, CheckError
from motune.ir.ops import host_calls
from motune.ir.ops.bundles import Bundled
from motune.ir.ops.core import Operator, require
from motune.ir.types import BOOL, Array, TensorType

#: The kind of check that tests that a data-dependent branch takes the same path as when the program was traced, since
#: only that path is compiled. The program writes to no argument before its last such check.
BRANCH = "branch"
#: The kind of check that the guard (the run-time error check) uses. If it fails, the arguments are left as the caller
#: passed them, and the call runs again at full precision.
GUARD = "guard"


@dataclass(frozen=True)
class Check(Operator):
    """Ends the call with an error unless its operand, a bool scalar, is true."""

    mnemonic = "check"
    has_effect = True
    #: A key of `CHECK_ERRORS`, which selects the exception class.
    kind: str
    #: The error message: the source location and the cause.
    message: str

    def infer(self, condition: TensorType) -> TensorType:
        require(self.kind in CHECK_ERRORS, f"a check's kind is one of {', '.join(CHECK_ERRORS)}")
        require(condition == TensorType(BOOL, ()), f"the condition is {condition}, and must be bool[]")
        return condition

    def evaluate(self, condition: Array) -> Array:
        if not condition:
            raise self.error()
        return condition

    def error(self) -> CheckError:
        return CHECK_ERRORS[self.kind](self.message)


@dataclass(frozen=True)
class HostCall(Bundled):
    """Calls a NumPy or SciPy function that motune cannot compile. It has a result for each array that is returned."""

    mnemonic = "host_call"
    #: The function's qualified name, such as `numpy.linalg.qr`.
    function: str
    #: The call's arguments as JSON, with placeholders for the operands. `host_calls.py` defines the encoding.
    arguments: str
    returns: tuple[TensorType, ...]
    #: What the user's code around this call could handle, as with `try`: "errors", "warnings" (and errors too), or ""
    #: for neither. The handler is not compiled, so such an error or warning raises `BranchError`, the error for any
    #: path that was not traced.
    handled: str = ""

    def result_types(self, *operands: TensorType) -> Sequence[TensorType]:
        host_calls.verify(self.function, self.arguments, len(operands))
        require(self.handled in ("", "errors", "warnings"), "`handled` is errors, warnings or empty")
        return self.returns

    def results(self, *operands: Array) -> Sequence[Array]:
        handles_warnings = self.handled == "warnings"
        try:
            with warnings.catch_warnings(action="error") if handles_warnings else contextlib.nullcontext():
                return host_calls.run(
                    self.function, self.arguments, operands, self.returns, "warn" if handles_warnings else "ignore"
                )
        except (CheckError, Warning) as error:
            if not self.handled:
                raise
            raise BranchError(f"{error}. The program may handle that, and only calls without it are compiled") from None
