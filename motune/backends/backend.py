"""Defines the interface between the compiler and its back ends: the `Backend` and `Executable` protocols.

A *level* is a precision at which a matrix product can run, such as `int8`, and a *site* is a product in the user's
source. The search chooses a *plan*, which gives each site a level. The *guard* is compiled-in code that predicts a
call's error at run time. *Named sizes* are array dimensions that stay symbolic until the call.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from motune.backends.signals import Listener
from motune.cache import Cache
from motune.errors import TargetError
from motune.ir.graph import Graph, Op
from motune.ir.types import Array
from motune.levels import Level, level_named


class Executable(Protocol):
    """A compiled graph, ready to be called."""

    graph: Graph

    def __call__(
        self,
        arrays: Sequence[Array],
        listener: Listener | None = None,
        call_index: int | None = None,
        always: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> list[Array]:
        """Runs the graph on `arrays`, which it may mutate, and returns its results. A failed check raises.

        A *check* is a run-time assertion in the graph. `call_index` numbers the call, and by default counts up. A
        stochastic level stores several random roundings of its weights, and uses this number to choose among them.
        `listener` is a callback that receives the guard's findings. It is called if the guard found something, or if
        `always` is set. `sizes` gives the values of the graph's named sizes. If those values violate a condition that
        the graph assumes, a `SizeError` is raised before anything runs.
        """

    def profile(self, arrays: Sequence[Array]) -> dict[Op, float]:
        """Runs the graph once, and returns the seconds spent on each product and on each other top-level op."""

    def kernel(self, id: str) -> str:
        """Returns the name of the kernel for the product with this id, as `kind.level.instruction-set.instruction`."""


class Backend(Protocol):
    """A target: one kind of machine, and the code generator for it."""

    name: str
    #: The names of the passes that a graph goes through, after its plan is applied and before `build`.
    lowering: ClassVar[tuple[str, ...]]
    #: The levels that the search tries unless the user names others. With None, the search chooses the candidates for
    #: each site separately.
    default_levels: ClassVar[tuple[str, ...] | None] = None
    #: Whether the target compiles graphs that have named sizes. If not, each new shape is compiled separately.
    takes_sizes: ClassVar[bool] = False
    #: Whether the target compiles loops and branches. If not, tracing unrolls each loop, and records only the branches
    #: that the sample input takes.
    takes_control: ClassVar[bool] = False
    #: Tracing splits a large factorisation or solve into products and small unblocked ops. These are the size limits of
    #: an unblocked op: the order of a triangular matrix, and the width of an LU panel. None keeps the front end's
    #: defaults.
    solver_blocks: ClassVar[tuple[int, int] | None] = None

    @property
    @abstractmethod
    def instruction_set(self) -> str:
        """The name of the instruction set that the code is generated for, such as `avx2` or `ptx`."""

    @property
    @abstractmethod
    def levels(self) -> tuple[str, ...]:
        """The names of the levels that the target can run."""

    @property
    def device(self) -> Any:
        """The accelerator whose device arrays a call may pass as arguments, or None for a CPU."""
        return None

    def resident(self, array: Array) -> Any:
        """Returns the array in the memory that the target's kernels read, so that timings exclude host copies."""
        return array

    def spelling(self, level: str) -> str:
        """Returns the level's name with any options that make the interpreter match this target: `int8{on=gpu}`."""
        return level

    @abstractmethod
    def build(self, graph: Graph, threads: int, cache: Cache) -> Executable:
        """Compiles a graph that has been through the `lowering` passes. `cache` shares converted constants."""

    @abstractmethod
    def require_runnable(self) -> None:
        """Raises an error if this machine cannot run the target's code."""

    def can_gain(self, level: Level, streams_constant: bool) -> bool:
        """Returns whether a level can be faster on this target than every more accurate level.

        The search skips a level that cannot be faster, unless the user names that level. `streams_constant` says that
        the product may be limited by the memory traffic for a constant operand, in which case a smaller operand type is
        enough to gain time.
        """
        return True

    def require_exportable(self) -> None:
        """Raises an error if the target's code cannot be exported to a file."""
        return

    def require_level(self, spelling: str) -> None:
        """Raises `TargetError` if the target cannot run this level, whose name may have options in braces."""
        if (name := level_named(spelling).name) not in self.levels:
            raise TargetError(f"the target {self.name} has no level {name}; choose from {', '.join(self.levels)}")
