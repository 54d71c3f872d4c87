"""A plug-in from outside the package, with a level, a strategy and a pass."""

from dataclasses import dataclass

import numpy as np

from motune.plugin import BlockedLevel, Constant, Elementwise, Pass, register, register_level, register_strategy

INT12 = register_level(
    BlockedLevel("int12", 7e-4, np.dtype("int16"), np.dtype("int32"), block=256, peak=2047, colour="#117733")
)


@register_strategy
def lowest(search):
    """Every site at its least accurate choice, whatever that gains."""
    search.check(tuple(len(decision.choices) - 1 for decision in search.evaluator.decisions))


@register
@dataclass(frozen=True)
class Reciprocal(Pass):
    name = "reciprocal"
    requires = ("mark",)
    error: float = 0.0

    def run(self, graph, context):
        def rule(builder, op, operands):
            if op.operator != Elementwise("divide") or not isinstance(operands[1].operator, Constant):
                return None
            inverse = builder.add(Constant(np.asarray((1 + self.error) / operands[1].operator.value)))
            return builder.add(Elementwise("multiply"), operands[0], inverse)

        return graph.rewrite(rule).pruned()
