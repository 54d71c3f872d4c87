"""What the command line tells the benchmarks that take options."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    #: Small sizes, at which the targets do not apply.
    quick: bool = False
    #: The folder for plots, if any are wanted.
    plots: Path | None = None
    #: The folder to which `export_models.py` wrote.
    models: Path = Path("models")

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def target(self, figure: float | None) -> float | None:
        """A target that was set for the full size."""
        return None if self.quick else figure
