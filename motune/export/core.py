"""Exports the *core* of an integer-only program, as an object file and a C header that suit a microcontroller.

An integer-only program quantises its float inputs, computes on integers, and dequantises its outputs. The core is the
part in between. It needs no library or floating-point unit, and the header gives the caller each scale and zero point.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from motune.backends.bare import MICROCONTROLLERS, Bare
from motune.backends.cpu import Target
from motune.driver.pipeline import run_passes
from motune.export.files import replacing_with_header
from motune.export.interface import Parameter, c_prefix, parameters_of, render
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Dequantise, Quantise
from motune.ir.plan import Plan


@dataclass(frozen=True)
class Port:
    """One input or output array of the core, as the header's template describes it."""

    parameter: Parameter
    #: The operator that holds the array's scale and zero point. None if the original program has integers there too.
    conversion: Quantise | Dequantise | None


def export_core(name: str, graph: Graph, plan: Plan, path: Path, target: str | None) -> Path:
    """Converts `graph` to integers with the value ranges in `plan`, and writes its core and the header.

    Mutated arguments become ordinary outputs, after the results.
    """
    # `target` names a microcontroller or a CPU. For a CPU, only its architecture's baseline instructions are used.
    machine = MICROCONTROLLERS.get(target or "") or Target.named(target).isa.machine.baseline
    (core, conversions), prefix = core_of(run_passes("apply-ranges", graph, plan)), c_prefix(path.stem)
    program = Bare(run_passes("fuse", core, Plan()), machine, f"{prefix}_run")
    ports = [Port(*pair) for pair in zip(parameters_of(core), conversions, strict=True)]
    with replacing_with_header(path) as (built, header):
        text = render(
            "core.h", program=name, target=target or machine.architecture, prefix=prefix, ports=ports, core=program
        )
        header.write_text(text, "ascii")
        with built.open("wb") as file:
            program.write_object(file)
    return path


def core_of(graph: Graph) -> tuple[Graph, list[Quantise | Dequantise | None]]:
    """Strips the quantise and dequantise ops from a graph, so that its inputs and outputs are integers.

    Returns the new graph, and the operator that was removed (or None) for each input and then each output.
    """
    quantisers = {op.operands[0]: op for op in graph.ops if isinstance(op.operator, Quantise)}
    builder, new = Builder(graph.name), dict[Op, Op]()
    # An input's entry is the op where its integers first appear: its `Quantise`, or else the input itself.
    entries = [quantisers.get(op, op) for op in graph.inputs]
    for op, entry in zip(graph.inputs, entries, strict=True):
        new[entry] = builder.input(vars(op.operator)["name"], entry.type)
    for op in graph.ops:
        if isinstance(op.operator, Dequantise):
            new[op] = new[op.operands[0]]
        elif op not in new:
            new[op] = builder.add(op.operator, *map(new.__getitem__, op.operands))
    operators = (op.operator for op in (*entries, *graph.outputs))
    conversions = [x if isinstance(x, Quantise | Dequantise) else None for x in operators]
    return builder.finish([new[op] for op in graph.outputs]).pruned(), conversions
