"""A table of the partial derivatives (*slopes*) of the elementwise float functions, for the guard's error model.

`pointwise.py` multiplies each operand's error by its slope. The slopes are computed beside the program in every call,
so a costly derivative is replaced by a cheap formula of about the same mean square, such as 1 for `sin`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from motune.guard.expressions import Expression, Operand


def _selection_slopes(is_first: Expression, result: Expression) -> tuple[Operand, ...]:
    """Returns the slopes of an op that picks one of two operands: 1 for the chosen one, and 0 for the other."""
    first = result.coerce(1).where(is_first, 0)
    return first, 1 - first


def _root(x: Expression) -> Expression:
    return x.apply("sqrt")


#: For each function, a callback from its result `r` and its operands to the slope with respect to each operand.
SLOPES: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "add": lambda r, x, y: (1, 1),
    "subtract": lambda r, x, y: (1, -1),
    "multiply": lambda r, x, y: (y, x),
    "divide": lambda r, x, y: (1 / y, -r / y),
    "floor_divide": lambda r, x, y: (1 / y, -r / y),
    "remainder": lambda r, x, y: (1, (r - x) / y),
    "negative": lambda r, x: (-1,),
    "absolute": lambda r, x: (x.coerce(1).apply("copysign", x),),
    "sign": lambda r, x: (0,),
    "copysign": lambda r, x, y: (x.coerce(1).apply("copysign", x * y), 0),
    "maximum": lambda r, x, y: _selection_slopes(x > y, r),
    "minimum": lambda r, x, y: _selection_slopes(x < y, r),
    # A rounding gets the slope 1, which is its average over many steps.
    **dict.fromkeys(["rint", "floor", "ceil", "trunc", "sin", "cos"], lambda r, x: (1,)),
    "sqrt": lambda r, x: (0.5 / r,),
    "exp": lambda r, x: (r,),
    "expm1": lambda r, x: (r + 1,),
    "exp2": lambda r, x: (r * math.log(2),),
    "log": lambda r, x: (1 / x,),
    "log1p": lambda r, x: (1 / (x + 1),),
    "log2": lambda r, x: (math.log2(math.e) / x,),
    "log10": lambda r, x: (math.log10(math.e) / x,),
    "logaddexp": lambda r, x, y: ((x - r).apply("exp"), (y - r).apply("exp")),
    # The slopes of `tanh` and `erf` fall off more slowly than the true derivatives on purpose: an error can carry a
    # saturated operand back into the steep part.
    "tanh": lambda r, x: (1 / (abs(x) + 1),),
    "erf": lambda r, x: (2 / math.sqrt(math.pi) / (x * x + 1),),
    "power": lambda r, x, y: (r * y / x, r * abs(x).apply("log")),
    "cbrt": lambda r, x: (r / (x * 3),),
    "hypot": lambda r, x, y: (x / r, y / r),
    "tan": lambda r, x: (r * r + 1,),
    "sinh": lambda r, x: (abs(r) + 1,),
    "cosh": lambda r, x: (r.apply("copysign", x),),
    "arcsin": lambda r, x: (1 / _root(1 - x * x),),
    "arccos": lambda r, x: (-1 / _root(1 - x * x),),
    "arctan": lambda r, x: (1 / (x * x + 1),),
    "arctan2": lambda r, y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    "arcsinh": lambda r, x: (1 / _root(x * x + 1),),
    "arccosh": lambda r, x: (1 / _root(x * x - 1),),
    "arctanh": lambda r, x: (1 / (1 - x * x),),
}
