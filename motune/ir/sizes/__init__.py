"""Sizes that are known only at run time. `docs/sizes.md` explains how the compiler works with them."""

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
