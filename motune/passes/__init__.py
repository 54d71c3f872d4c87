"""The passes between a captured graph and a compiled program. Importing this package registers them."""

from motune.passes.adjuster import Adjuster
from motune.passes.calibrator import Calibrator
from motune.passes.finalizer import Finalizer
from motune.passes.marker import Marker
from motune.passes.simplify import Simplify

__all__ = ["Adjuster", "Calibrator", "Finalizer", "Marker", "Simplify"]
