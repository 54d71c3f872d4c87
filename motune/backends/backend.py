"""What the rest of the compiler may ask of a back end, and of the programs that it builds."""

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
    graph: Graph

    def __call__(
        self,
        arrays: Sequence[Array],
        listener: Listener | None = None,
        turn: int | None = None,
        always: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> list[Array]:
        """Runs the graph, writes into `arrays` what it mutates, and returns its results. A failed check raises.

        `turn` is the call's number, by default the next. `listener` hears what the guard found, if it found anything
        or `always` is set. `sizes` has the graph's named sizes. If they break a condition, a `SizeError` comes first.
        """

    def profile(self, arrays: Sequence[Array]) -> dict[Op, float]:
        """Runs once, and gives the seconds spent on each product, and on each other op outside a region."""

    def kernel(self, id: str) -> str:
        """The name of the kernel for the product with this id, as `kind.level.instruction-set.instruction`."""


class Backend(Protocol):
    """A target: one kind of machine, and the code generator for it."""

    name: str
    #: The names of the passes that a graph goes through, after its plan is applied and before `build`.
    lowering: ClassVar[tuple[str, ...]]
    #: The levels that a search tries unless the user names others. None leaves that to each site.
    default_levels: ClassVar[tuple[str, ...] | None] = None
    #: Whether it builds graphs that have named sizes. If not, each new shape is compiled.
    takes_sizes: ClassVar[bool] = False
    #: Whether it builds loops and branches. If not, a trace unrolls each loop, and follows the sample's branches.
    takes_control: ClassVar[bool] = False
    #: The largest triangle, and the widest panel, that a traced factorisation leaves to one unblocked step.
    solver_blocks: ClassVar[tuple[int, int] | None] = None

    @property
    @abstractmethod
    def instruction_set(self) -> str: ...

    @property
    @abstractmethod
    def levels(self) -> tuple[str, ...]: ...

    @property
    def device(self) -> Any:
        """The accelerator whose own arrays a call may pass, if there is one."""
        return None

    def resident(self, array: Array) -> Any:
        """The array where the target's kernels read it, so that a call on it is timed without a copy from the host."""
        return array

    def spelling(self, level: str) -> str:
        """The spelling under which the interpreter computes what this target does at a level."""
        return level

    @abstractmethod
    def build(self, graph: Graph, threads: int, cache: Cache) -> Executable: ...

    @abstractmethod
    def require_runnable(self) -> None: ...

    def can_gain(self, level: Level, streams_constant: bool) -> bool:
        """Whether a level can be faster than all more accurate ones. A search tries no other unless the user names it.

        With `streams_constant`, reading a constant may be what bounds the product, and not the arithmetic.
        """
        return True

    def require_exportable(self) -> None:
        """Raises an error if its code cannot be written to a file."""
        return

    def require_level(self, spelling: str) -> None:
        if (name := level_named(spelling).name) not in self.levels:
            raise TargetError(f"the target {self.name} has no level {name}; choose from {', '.join(self.levels)}")
