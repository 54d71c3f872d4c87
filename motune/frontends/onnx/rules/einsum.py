"""Imports ONNX's `Einsum` as pairwise matrix products, in a cheap order that `frontends/contractions.py` chooses.

A *label* is the subscript letter of an axis. Each matrix product is a *site*, for which the tuner chooses a precision.
The site's key is the node's number and a bit mask (`members`) of the operands that went into the product. `e` is the
graph builder.
"""

from __future__ import annotations

from motune.frontends import decompositions
from motune.frontends.contractions import factors_of, multiplied, parse_subscripts
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value
from motune.ir.ops import require


@rule("Einsum")
def einsum(e: Importer, *operands: Value, equation: str) -> Value:
    """Imports `Einsum`. A *factor* is an operand or a partial product, together with the labels of its axes."""
    subscripts, result = parse_subscripts(equation.replace(" ", ""), [x.shape for x in operands])
    # The `zip` separates the operands from their labels.
    factors = factors_of(*zip(*map(_without_repeats, operands, subscripts), strict=True))
    product, _ = multiplied(factors, result, lambda a, b: f"node{e.node.number}.{a.members | b.members}")
    # Any label that is not in the result is summed over, and the axes are put in the order of the result.
    return product.summed(result).ordered(result)


def _without_repeats(x: Value, labels: str) -> tuple[Value, str]:
    """Returns `x` with the diagonal taken for each repeated label, and the labels of the axes that are left."""
    while label := next((each for each in labels if labels.count(each) > 1), None):
        first, last = labels.index(label), labels.rindex(label)
        extent = x.shape[first]
        require(x.shape[last] == extent, f"the axes labelled {label!r} of {x.op.type} differ in extent")
        others = [axis for axis in range(x.rank) if axis not in (first, last)]
        flat = x.transpose([first, last, *others]).reshape([extent * extent, *(x.shape[axis] for axis in others)])
        # In a flattened n×n matrix, the diagonal is at the multiples of n + 1.
        x = decompositions.gather(flat, 0, decompositions.positions(x.builder, extent) * (extent + 1))
        labels = label + "".join(labels[axis] for axis in others)
    return x, labels
