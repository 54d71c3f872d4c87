"""The IR verifier: checks that a graph is well-formed SSA and that every op has the type its operator gives.

The pass manager runs it after each pass. It takes time linear in the size of the graph.
"""

from __future__ import annotations

from motune.errors import IRError
from motune.ir.analysis.constants import constant_sides
from motune.ir.analysis.sites import needs_constant
from motune.ir.control import Control
from motune.ir.op import Block, Op
from motune.ir.ops import Cell, Constant, Input, MatMul, Result, Tally
from motune.ir.sizes import assuming, within
from motune.ir.text.printer import Printer

#: A message quotes no more of an op's line than this, since the line of a constant can be megabytes long.
_QUOTED_LENGTH = 200


#: A cache of the ops that have been type-checked. The key is the `id` of the operator, result type and operand types.
#: The value keeps those objects alive, so that their ids are not reused.
Checked = dict[tuple[int, ...], Op]


def verify(graph: Block, checked: Checked | None = None) -> None:
    """Raise an `IRError` that shows the first faulty op, if there is one.

    A pass keeps most operators and types as they are. Share one `checked` across a pipeline, so that the unchanged ops
    are type-checked only once.
    """
    # Type rules compare extents, so the graph's symbolic sizes must be in scope. `assuming` starts a new scope.
    with assuming(graph.sizes):
        _verify(graph, {} if checked is None else checked, is_group=False)


def _verify(graph: Block, checked: Checked, is_group: bool) -> None:
    """Verifies one block. `is_group` says whether the block is the body of a fused group of ops."""
    _verify_inputs(graph)
    defined = set(graph.inputs)
    for op in graph.ops:
        try:
            _verify_structure(op, defined, is_group)
            if (key := (id(op.operator), id(op.type), *[id(x.type) for x in op.operands])) not in checked:
                _verify_types(op, checked)
                checked[key] = op
        except IRError as error:
            line = Printer(graph).op(op)[:_QUOTED_LENGTH]
            raise IRError(f"{op.location or f'graph {graph.name}'}: {error}\n  {line}") from None
        defined.add(op)
    _require(defined.issuperset(graph.outputs), graph, "an output is not defined in the graph")
    _verify_writes(graph)


def _verify_inputs(graph: Block) -> None:
    names = set()
    for op in graph.inputs:
        if not isinstance(op.operator, Input) or op.operands or op.type != op.operator.type:
            raise IRError(f"graph {graph.name}: an input was not made by Builder.input")
        _require(op.operator.name not in names, graph, f"two inputs are named {op.operator.name!r}")
        names.add(op.operator.name)


def _verify_structure(op: Op, defined: set[Op], is_group: bool) -> None:
    """Checks that the op is defined once and after its operands, and the rules on which ops may be its operands."""
    if op in defined:
        raise IRError("this op appears twice")
    if isinstance(op.operator, Input):
        raise IRError("an input belongs among the graph's inputs, not its ops")
    if not defined.issuperset(op.operands):
        raise IRError("an operand is not defined before this op")
    if isinstance(op.operator, Result) or any(isinstance(x.operator, Control) for x in op.operands):
        _verify_result(op)
    # A `Tally` adds to a `Cell`, an accumulator of the run-time error check. In a group, the cell comes in as an input.
    if isinstance(op.operator, Tally) and not isinstance(op.operands[2].operator, Input if is_group else Cell):
        raise IRError("a tally's last operand must be a `cell`")
    # Some precisions (`level`) quantise one operand ahead of time. `weights` names that operand, which must be
    # constant.
    if isinstance(op.operator, MatMul) and needs_constant(op) and op.operator.weights not in constant_sides(op):
        raise IRError(
            f"level {op.operator.level} needs operand {op.operator.weights} to be a constant; "
            "if the other operand is the constant, name it in the product's `weights` attribute"
        )


def _verify_result(op: Op) -> None:
    """Checks that only its `Result` ops read a loop or an `if`, and that a `Result` op reads nothing else."""
    source = op.operands[0] if op.operands else op
    types = (x.type for x in source.operands)
    # `extracts` lists the valid `Result` operators, one for each value that the loop or `if` yields.
    if not isinstance(source.operator, Control) or op.operator not in source.operator.extracts(*types):
        raise IRError("a loop or an `if` has only the results that it carries; name them in brackets")


def _verify_types(op: Op, checked: Checked) -> None:
    """Verifies the op's regions, and checks that its recorded type is the one that its operator infers."""
    for region in op.regions:
        if not isinstance(op.operator, Control):
            _verify(region, checked, is_group=True)
            continue
        # `within` nests in the current scope, and adds the region's loop index and the conditions that hold inside it.
        with within(region.sizes):
            _verify(region, checked, is_group=False)
    if isinstance(op.operator, Constant) and not op.operator.value.flags.aligned:
        raise IRError("a constant must be aligned; copy the array")
    inferred = op.operator.checked_type(*(operand.type for operand in op.operands))
    if inferred != op.type:
        raise IRError(f"the operator gives {inferred}, not {op.type}")


def _verify_writes(graph: Block) -> None:
    """Checks that the graph writes only to inputs, once each and in order, with values of the inputs' types."""
    targets = [target for target, _ in graph.writes]
    written = set(targets)
    in_order = targets == [op for op in graph.inputs if op in written]
    _require(in_order, graph, "the targets of writes must be distinct inputs, in the inputs' order")
    for target, value in graph.writes:
        _require(value.type == target.type, graph, f"an input of {target.type} cannot hold {value.type}")


def _require(condition: bool, graph: Block, message: str) -> None:
    if not condition:
        raise IRError(f"graph {graph.name}: {message}")
