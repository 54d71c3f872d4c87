"""Imports ONNX's recurrent layers, `RNN`, `GRU` and `LSTM`, as IR loops.

The *input projection*, the product of the input and W, is computed for all time steps at once. A loop for each
direction then applies the layer's *cell*, which computes the new states from one step's projection and the old states.
`e` is the graph builder. X, W, R, B and P are the standard's names for the input, its weights, the recurrent weights,
the biases and the peephole weights.

A *gate* is a block of as many columns as there are hidden units, in W, R and the projection. A *pass* is the loop of
one direction. `repeat` builds an IR loop from a callback, and `item_of(x, i)` is `x[i]`. A `Value` is always truthy, so
`if lengths` and `b and ...` test only whether an optional input is given.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.loops import Iteration, item_of, repeat, stacked
from motune.frontends.onnx.rules import activations
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, where
from motune.ir.ops import require
from motune.ir.types import INDEX, Shape

#: The attributes that all three operators have. `_Layer` reads them.
_SHARED = ("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "layout")
#: For each value of the `direction` attribute, whether each of its passes over the sequence runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

#: The functions that the `activations` attribute can name, in lower case.
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "affine": lambda e, x, alpha=1.0, beta=0.0: alpha * x + beta,
    "elu": activations.elu,
    "hardsigmoid": activations.hard_sigmoid,
    "leakyrelu": activations.leaky_relu,
    "relu": activations.relu,
    "scaledtanh": lambda e, x, alpha, beta: alpha * (beta * x).apply("tanh"),
    "sigmoid": activations.sigmoid,
    "softplus": activations.softplus,
    "softsign": activations.softsign,
    "tanh": lambda e, x: x.apply("tanh"),
    "thresholdedrelu": activations.thresholded_relu,
}


@dataclass(frozen=True)
class _Direction:
    """The weights and activations of one direction of a layer, with the operations that a cell is written in."""

    e: Importer
    #: The direction's index: 0, or 1 for the backward half of a bidirectional layer.
    number: int
    #: The recurrent weights, with a column for each unit of each gate.
    weights: Value
    #: The activation functions, in the order of the `activations` attribute.
    functions: Sequence[Callable[[Value], Value]]
    clip: float | None

    def product(self, h: Value, gates: range | None = None) -> Value:
        """Multiplies the hidden state by the recurrent weights of a range of gates, or of all of them.

        The index passed to `e.matmul` identifies the product to the tuner, which chooses a precision for each index.
        The input projection has index 0. Each direction has two more: the first for a range that starts at gate 0, and
        the second for any other range.
        """
        size, first = self.weights.shape[0], gates.start if gates else 0
        weights = self.weights.sliced(1, range(first * size, gates.stop * size)) if gates else self.weights
        return self.e.matmul(h, weights, 1 + 2 * self.number + bool(first))

    def gates(self, x: Value) -> list[Value]:
        """Splits the last axis of `x` into one slice for each gate."""
        size = self.weights.shape[0]
        return [x.sliced(-1, range(start, start + size)) for start in range(0, x.shape[-1], size)]

    def activate(self, function: int, x: Value) -> Value:
        """Applies the activation with this index, after clipping `x` if the layer has a `clip`."""
        return self.functions[function](x if self.clip is None else decompositions.clip(x, -self.clip, self.clip))


#: Computes the new states from one step's input projection and the old states. The first state is also the output.
Cell = Callable[[_Direction, Value, Sequence[Value]], Sequence[Value]]


class _Layer:
    """Validates the inputs that all three operators share, and builds the loops around a cell.

    Internally time is the first axis, whatever the node's `layout`.
    """

    def __init__(
        self,
        e: Importer,
        gates: int,
        functions: Sequence[str],
        x: Value,
        w: Value,
        r: Value,
        b: Value | None = None,
        lengths: Value | None = None,
        h: Value | None = None,
    ) -> None:
        """`gates` is the number of gates, and `functions` names the default activations of one direction.

        From `x` on, the parameters are the node's first six inputs: X, W, R, B, the length of each sequence, and the
        initial hidden state.
        """
        attributes = e.node.attributes
        direction, layout = attributes.get("direction", "forward"), attributes.get("layout", 0)
        require(direction in _DIRECTIONS, f"there is no direction {direction!r}")
        require(layout in (0, 1), f"there is no layout {layout}")
        require(x.rank == r.rank == 3, f"X and R are {x.op.type} and {r.op.type}, and must have rank 3")
        self._e, self._backwards, self._is_batch_first = e, _DIRECTIONS[direction], bool(layout)
        # `size` is the number of hidden units, and `width` is the number of columns of all gates together.
        self._x, self.passes, self.size = self._swapped(x), len(self._backwards), int(r.shape[2])
        require(self.size > 0, "it has no hidden units")
        require(attributes.get("hidden_size", self.size) == self.size, f"hidden_size disagrees with R, {r.op.type}")
        self.width = gates * self.size
        self._w = _shaped("W", w, (self.passes, self.width, x.shape[2]))
        self._r = _shaped("R", r, (self.passes, self.width, self.size))
        self._functions = _functions(e, functions, self.passes)
        self._b, self._lengths, self._h = b and _shaped("B", b, (self.passes, 2 * self.width)), lengths, h

    def _swapped(self, x: Value) -> Value:
        """Converts between the node's layout and the internal one, by swapping the first two axes if batch is first."""
        return x.move_axis(0, 1) if self._is_batch_first else x

    def state_bias(self, number: int) -> Value | None:
        """Returns the recurrent bias of one direction, which is the second half of B, or None if there is no B."""
        return self._b and item_of(self._b, number).sliced(0, range(self.width, 2 * self.width))

    def run(self, cell: Cell, *more_states: Value | None, adds_state_bias: bool = True) -> list[Value]:
        """Builds the layer, and returns the outputs of all time steps, followed by the final value of each state.

        `more_states` has the initial values of any states after the hidden one. With `adds_state_bias`, the recurrent
        bias is added to the input projection, outside the loop. Otherwise the cell must add it.
        """
        lengths, initial = self._lengths, (self._h, *more_states)
        e, (steps, batch, features), columns = self._e, self._x.shape, self.passes * self.width
        projections = e.matmul(self._x.reshape((steps * batch, features)), self._w.reshape((columns, features)).mT)
        if self._b:
            # B holds the input bias, `outer`, followed by the recurrent bias, `inner`.
            outer, inner = (self._b.sliced(1, half) for half in decompositions.split([self.width] * 2))
            projections += (outer + inner if adds_state_bias else outer).reshape((columns,))
        projections = projections.reshape((steps, batch, self.passes, self.width)).move_axis(2, 0)
        if lengths:
            lengths = _shaped("sequence_lens", lengths, (batch,)).cast(INDEX).reshape((batch, 1))
            e.check("index", (lengths >= 0) & (lengths < steps + 1), f"a length is not from 0 to {steps}")
        shape = self.passes, batch, self.size
        zero = self._x.coerce(0).broadcast(shape)
        starts = [_shaped("an initial state", self._swapped(x), shape) if x else zero for x in initial]
        passes = [
            self._run_pass(cell, n, item_of(projections, n), lengths, [item_of(x, n) for x in starts])
            for n in range(self.passes)
        ]
        *states, outputs = zip(*passes, strict=True)
        # Exporters usually merge the directions into the feature axis next. The outputs are stacked as (time, batch,
        # direction, hidden), so that this merge needs no copy, and then transposed to the order that the standard
        # specifies.
        output = stacked(outputs, 2).transpose((1, 0, 2, 3) if self._is_batch_first else (0, 2, 1, 3))
        return [output, *(self._swapped(stacked(each, 0)) for each in states)]

    def _run_pass(
        self, cell: Cell, number: int, projections: Value, lengths: Value | None, starts: Sequence[Value]
    ) -> list[Value]:
        """Builds the loop of one direction, and returns its final states, followed by the outputs of all time steps.

        Past a sequence's length, its states stay unchanged and its output is zero.
        """
        e, steps = self._e, projections.shape[0]
        direction = _Direction(
            e, number, item_of(self._r, number).mT, self._functions[number], e.node.attributes.get("clip")
        )

        def step(iteration: int, old: Sequence[Value]) -> Iteration:
            time = steps - 1 - iteration if self._backwards[number] else iteration
            new = cell(direction, item_of(projections, time), old)
            if not lengths:
                # The new states are carried on, and the hidden state is stored as the output for this time step.
                return Iteration(new, [(new[0], time)])
            is_live = lengths > time
            kept = [where(is_live, x, y) for x, y in zip(new, old, strict=True)]
            return Iteration(kept, [(where(is_live, new[0], 0), time)])

        *states, output = repeat(e, steps, starts, step, number)
        # The standard leaves open the last state of an empty sequence. ONNX Runtime gives zeros.
        return [*(where(lengths > 0, x, 0) if lengths else x for x in states), output]


def _shaped(name: str, x: Value, shape: Shape) -> Value:
    """Returns `x`, after checking that it has this shape. `name` describes it in the error."""
    require(x.shape == shape, f"{name} is {x.op.type}, and must be {x.op.type.with_shape(shape)}")
    return x


def _functions(e: Importer, defaults: Sequence[str], passes: int) -> list[list[Callable[[Value], Value]]]:
    """Returns the activation functions of each direction.

    Each function that has an alpha or a beta takes the next one from `activation_alpha` or `activation_beta`.
    """
    attributes, count = e.node.attributes, len(defaults)
    names = attributes.get("activations") or [*defaults] * passes
    # The standard's default for `RNN` lists two activations even for one direction, so two are accepted then.
    require(len(names) in (count * passes, max(2, count * passes)), f"it needs {count * passes} activations")
    unused = {key: [*attributes.get(f"activation_{key}", ())] for key in ("alpha", "beta")}
    functions: list[Callable[[Value], Value]] = []
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"there is no activation {name!r}")
        parameters = inspect.signature(function := _ACTIVATIONS[name.lower()]).parameters
        given = {key: values.pop(0) for key, values in unused.items() if key in parameters and values}
        require(name.lower() != "scaledtanh" or len(given) == 2, f"{name} needs an alpha and a beta")
        functions.append(functools.partial(function, e, **given))
    return [functions[n * count : (n + 1) * count] for n in range(passes)]


@rule("RNN", also=_SHARED)
def rnn(e: Importer, *inputs: Any) -> list[Value]:
    def cell(direction: _Direction, projection: Value, states: Sequence[Value]) -> list[Value]:
        return [direction.activate(0, direction.product(states[0]) + projection)]

    return _Layer(e, 1, ["Tanh"], *inputs).run(cell)


@rule("GRU", also=_SHARED)
def gru(e: Importer, *inputs: Any, linear_before_reset: int = 0) -> list[Value]:
    """Imports `GRU`, whose gates are the update gate, the reset gate and the candidate state, called `new` here.

    With `linear_before_reset`, the reset gate scales the recurrent product, bias included. Otherwise it scales the old
    state before the candidate's product, so the cell needs two products.
    """

    def cell(direction: _Direction, projection: Value, states: Sequence[Value]) -> list[Value]:
        (old,), (update, reset, new) = states, direction.gates(projection)
        if linear_before_reset:
            product, bias = direction.product(old), layer.state_bias(direction.number)
            parts = direction.gates(product + bias if bias else product)
            new += direction.activate(0, reset + parts[1]) * parts[2]
        else:
            parts = direction.gates(direction.product(old, range(2)))
            new += direction.product(direction.activate(0, reset + parts[1]) * old, range(2, 3))
        update_gate = direction.activate(0, update + parts[0])
        return [(1 - update_gate) * direction.activate(1, new) + update_gate * old]

    layer = _Layer(e, 3, ["Sigmoid", "Tanh"], *inputs)
    return layer.run(cell, adds_state_bias=not linear_before_reset)


@rule("LSTM", also=_SHARED)
def lstm(e: Importer, *inputs: Any, input_forget: int = 0) -> list[Value]:
    """Imports `LSTM`. Its seventh input is the initial cell state, called memory here, and its eighth is P.

    With `input_forget`, the forget gate is 1 minus the input gate.
    """

    def cell(direction: _Direction, projection: Value, states: Sequence[Value]) -> list[Value]:
        # The standard orders the gates as input, output, forget and cell.
        sums, old = direction.gates(direction.product(states[0]) + projection), states[1]

        def gate(n: int, memory: Value) -> Value:
            """Returns the activation of gate `n`, which also sees `memory` if there are peephole weights."""
            peephole = peepholes and direction.gates(item_of(peepholes, direction.number))[n]
            return direction.activate(0, sums[n] + peephole * memory if peephole else sums[n])

        input_gate = gate(0, old)
        new = (1 - input_gate if input_forget else gate(2, old)) * old + input_gate * direction.activate(1, sums[3])
        # As in ONNX Runtime, the memory is not clipped before its activation.
        return [gate(1, new) * direction.functions[2](new), new]

    layer = _Layer(e, 4, ["Sigmoid", "Tanh", "Tanh"], *inputs[:6])
    initial_memory, p = (*inputs[6:], None, None)[:2]
    peepholes = p and _shaped("P", p, (layer.passes, 3 * layer.size))
    return layer.run(cell, initial_memory)
