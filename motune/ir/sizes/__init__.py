"""Symbolic sizes: extents, strides and loop indices whose values are known only at run time.

A *named size* is a variable such as a batch size, and a `Size` is an integer expression over named sizes. A comparison
that cannot be proved is answered for the call being compiled, and recorded as a *condition* that later calls must meet
to use the same code. `docs/sizes.md` explains how the compiler works with symbolic sizes.

expressions  `Size`, its arithmetic and its normal form
conditions   how comparisons are answered and recorded
arithmetic   `minimum`, `maximum` and other helpers that record no condition
indices      loop indices as named sizes
spans        `range` with symbolic bounds
"""

from motune.ir.sizes.arithmetic import (
    at_least,
    ceil_div,
    current,
    lower_bound,
    maximum,
    minimum,
    pinned,
    surely,
    typical,
)
from motune.ir.sizes.conditions import (
    NO_SIZES,
    Condition,
    Sizes,
    ascribe_conditions,
    assuming,
    solved,
    structurally,
    tentatively,
)
from motune.ir.sizes.expressions import Size, is_symbolic, names_in, parse_size, same, substituted
from motune.ir.sizes.indices import at_most, is_known, may_overflow, outside_loops, varies, within
from motune.ir.sizes.spans import Span
