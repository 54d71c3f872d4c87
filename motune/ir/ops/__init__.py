"""Re-exports the IR's operators, which are defined by family in this package's modules.

Each is a frozen dataclass whose fields are its attributes, with a type rule (`infer`) and a reference implementation in
NumPy (`evaluate`). Operators that hold nested graphs are in `ir/control.py` and `ir/regions.py`.
"""

from motune.ir.ops.bundles import Bundled, Extract, Result
from motune.ir.ops.complex import IMAGINARY, REAL, Complex, Part
from motune.ir.ops.core import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    Input,
    MatMul,
    Operator,
    Overwrite,
    PassThrough,
    Pointwise,
    Reduce,
    Reshape,
    Select,
    Slice,
    Transpose,
    Update,
    View,
    require,
)
from motune.ir.ops.effects import BRANCH, GUARD, Check, HostCall
from motune.ir.ops.indexing import Put, Scan, Take
from motune.ir.ops.integers import Dequantise, IntegerMatMul, InverseRoot, Quantise, Requantise
from motune.ir.ops.ledger import Cell, Converged, Estimate, LedgerOperator, Measure, Tally, Warn
from motune.ir.ops.linalg import Cholesky, PanelLU, SolverValue, SwapRows, TriangularSolve
from motune.ir.ops.sized import SIZE_FUNCTIONS, Append, SizeValue
from motune.ir.ops.windows import Windows
