"""Operators that can end a call early: checks, and calls back into NumPy."""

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

#: The kind of check that guards the way a branch went in the trace. No argument is written before the last one.
BRANCH = "branch"
#: The kind that sends a call to the program at full precision. If it fails, the arguments are left as they came.
GUARD = "guard"


@dataclass(frozen=True)
class Check(Operator):
    """Ends the call with an error unless its operand, a bool scalar, is true."""

    mnemonic = "check"
    has_effect = True
    #: One of `CHECK_ERRORS`.
    kind: str
    #: The place and the cause.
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
    """A function that has no native form, run by NumPy or SciPy between the compiled parts."""

    mnemonic = "host_call"
    #: Such as `numpy.linalg.qr`.
    function: str
    #: The call, with the operands' places marked, as `host_calls` spells it.
    arguments: str
    returns: tuple[TensorType, ...]
    #: What the program could handle, so that meeting it is a branch: "errors", or "warnings" as well.
    handled: str = ""

    def result_types(self, *operands: TensorType) -> Sequence[TensorType]:
        host_calls.verify(self.function, self.arguments, len(operands))
        require(self.handled in ("", "errors", "warnings"), "`handled` is errors, warnings or empty")
        return self.returns

    def results(self, *operands: Array) -> Sequence[Array]:
        hears = self.handled == "warnings"
        try:
            with warnings.catch_warnings(action="error") if hears else contextlib.nullcontext():
                return host_calls.run(
                    self.function, self.arguments, operands, self.returns, "warn" if hears else "ignore"
                )
        except (CheckError, Warning) as error:
            if not self.handled:
                raise
            raise BranchError(f"{error}. The program may handle that, and only calls without it are compiled") from None
