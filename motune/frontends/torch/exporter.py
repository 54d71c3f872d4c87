"""Runs a user's PyTorch module, and exports it to an ONNX model with `torch.onnx.export`.

`ModuleProgram` asks for an export whenever it has none that is valid for a call. A `Call` holds one call's arguments,
and in `arrays` its tensors as NumPy arrays. A *nest* is a structure of tuples, lists and dicts. It is stored with `...`
in place of each tensor, and `filler` puts tensors back. `outline` gives the nests of a call's arguments. The *FX graph*
is PyTorch's trace of the module, from which the ONNX model is made. It is held by an `ExportedProgram`.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import logging
import tempfile
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from motune.errors import ArgumentError
from motune.frontends.arguments import Parameters
from motune.frontends.nesting import is_named_tuple, leaves, map_leaves
from motune.frontends.onnx.model import Model
from motune.frontends.onnx.reading import read_model
from motune.frontends.program import Call
from motune.frontends.torch.conditions import conditions_of
from motune.frontends.torch.differences import first_difference
from motune.frontends.torch.export import Export, filler
from motune.frontends.torch.tensors import digest, is_input, outline
from motune.ir.types import Array


class Source:
    """Wraps the user's `nn.Module` or `ExportedProgram`, to run it and to export it. The module is never modified."""

    def __init__(self, program: Any) -> None:
        is_exported = isinstance(program, torch.export.ExportedProgram)
        self.module = program.module() if is_exported else program
        self.name = type(program).__name__
        self.parameters = Parameters(self.module.forward, self.name)
        # An `ExportedProgram` has no training or evaluation mode to check.
        self._has_mode = not is_exported
        self._require_inference()
        self._digest = self._state_digest()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module without gradients, after converting any NumPy arguments to tensors."""
        args, kwargs = self.parameters.map_all(lambda x, _: torch.as_tensor(x) if is_input(x) else x, args, kwargs)
        with torch.no_grad():
            return self.module(*args, **kwargs)

    def outputs(self, call: Call) -> list[Array]:
        """Runs the module on copies of the call's inputs, and returns its output tensors as a flat list of arrays."""
        return [x.numpy(force=True).copy() for x in pytree.tree_leaves(self._run(call)) if isinstance(x, torch.Tensor)]

    @contextlib.contextmanager
    def with_threads(self, threads: int | None) -> Iterator[None]:
        """Sets PyTorch's number of threads inside the `with` block. None leaves it as it is."""
        before = torch.get_num_threads()
        torch.set_num_threads(threads or before)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def export(self, call: Call) -> Export:
        """Exports the module for this call. The export is also valid for all other sizes that the exporter allows.

        It raises `ArgumentError` if the weights have changed, or if the module writes to an argument or a buffer.
        """
        self._require_inference()
        if self._state_digest() != self._digest:
            raise ArgumentError(f"{self.name}: these arguments need a new export, but its weights changed; tune again")
        args, kwargs = outline(self.parameters, call)
        program, model = self._exported(_Flat(self, args, kwargs), call)
        # PyTorch's record of the FX graph's inputs and outputs. The prefix "module." on a buffer's name comes from
        # `_Flat`.
        signature = program.graph_signature
        if changed := [*signature.user_inputs_to_mutate.values(), *signature.buffers_to_mutate.values()]:
            name = changed[0].removeprefix("module.") if changed[0].startswith("module.") else "an argument"
            raise ArgumentError(f"{self.name} changes {name} in place; make it compute on a .clone() instead")
        result = self._run(call)
        # These are PyTorch's placeholder tensors, whose symbolic shapes lead to the exporter's assumptions about sizes.
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in signature.user_inputs]
        conditions = conditions_of([n for x in inputs for n in x.shape], [n for x in call.arrays for n in x.shape])
        returns = self._result_nest(result)
        if ... not in leaves(returns).values():
            raise ArgumentError(f"{self.name} returns no tensor, so there is nothing to compile")
        # `returns` can be saved in a file, but has dicts for output classes. `rebuild` restores those classes.
        found, structure = pytree.tree_flatten(result)
        rebuild = functools.partial(_rebuild, structure, [... if isinstance(x, torch.Tensor) else x for x in found])
        return Export(model, args, kwargs, returns, conditions, rebuild, tuple(map(np.array, call.arrays)))

    def first_difference(self, call: Call) -> str | None:
        """Returns a phrase for where the module and its imported export first differ, or None if no place is found.

        It exports the module again, since an `Export` does not keep the FX graph.
        """
        # The caller has an error to report already, which a failure here must not replace.
        with contextlib.suppress(Exception):
            program, model = self._exported(_Flat(self, *outline(self.parameters, call)), call)
            return first_difference(self.module, functools.partial(self._run, call), program, model, call.arrays)
        return None

    def _run(self, call: Call) -> Any:
        """Calls the module on copies of the call's inputs. Any exception becomes an `ArgumentError`."""
        args, kwargs = self.parameters.map_all(filler(_copies(call)), *outline(self.parameters, call))
        try:
            return self(*args, **kwargs)
        except Exception as error:
            raise ArgumentError(f"{self.name} raises {type(error).__name__} on these arguments: {error}") from error

    def _exported(self, flat: _Flat, call: Call) -> tuple[Any, Model]:
        """Runs PyTorch's exporter, and returns its `ExportedProgram` and the ONNX model.

        The first attempt lets every axis longer than 1 be dynamic. If that fails, the second attempt uses fixed shapes,
        since some operators can be exported, or imported, only at fixed sizes.
        """
        dynamic_axes = [{axis: torch.export.Dim.AUTO for axis, n in enumerate(x.shape) if n > 1} for x in call.arrays]
        for shapes in ((dynamic_axes,), None):
            try:
                with _quietly(), _dynamic_sequence_lengths(), torch.no_grad():
                    exported = torch.onnx.export(
                        flat, (_copies(call),), dynamo=True, dynamic_shapes=shapes, verbose=False
                    )
                return exported.exported_program, self._model(exported)
            except Exception as error:
                failure: BaseException = error
        # Both attempts failed. If the module itself raises, or returns something unsupported, that is the better error.
        self._result_nest(self._run(call))
        if isinstance(failure, ArgumentError):
            raise failure
        while failure.__cause__:
            failure = failure.__cause__
        cause = str(failure).strip().partition("\n")[0]
        raise ArgumentError(
            f"{self.name} does not export ({type(failure).__name__}: {cause}). Rewrite that part until "
            "torch.onnx.export takes the module, or tune the submodules around it"
        ) from failure

    def _model(self, exported: Any) -> Model:
        """Reads the exporter's result as a `Model`, with each node named after the path of its submodule."""
        with tempfile.TemporaryDirectory() as folder:
            exported.save(path := Path(folder, "model.onnx"), external_data=True)
            try:
                model = read_model(path)
            except ArgumentError as error:
                raise ArgumentError(str(error).replace(path.name, f"The export of {self.name}", 1)) from None
        # A node's number is its position in the file, from 1.
        paths = [*map(_path_of, exported.model.graph)]
        nodes = tuple(replace(node, name=paths[node.number - 1]) for node in model.nodes)
        return replace(model, name=self.name, file=self.name, nodes=nodes)

    def _result_nest(self, value: Any) -> Any:
        """Returns the nest of a module's result, with `...` for each tensor and a dict for each output class."""
        if value is None or isinstance(value, torch.Tensor):
            return None if value is None else ...
        if isinstance(value, Mapping) and not pytree.tree_is_leaf(value):
            return {key: self._result_nest(item) for key, item in value.items()}
        if is_named_tuple(type(value)):
            return type(value)._make(map(self._result_nest, value))
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)(map(self._result_nest, value))
        advice = "pass use_cache=False" if "Cache" in type(value).__name__ else "wrap it in a module that leaves it out"
        raise ArgumentError(f"{self.name} returns a {type(value).__name__}, which is no tensor; {advice}")

    def _require_inference(self) -> None:
        """Raises `ArgumentError` if the module is in training mode, or has half-precision or non-CPU weights."""
        for path, each in self.module.named_modules():
            if self._has_mode and each.training:
                part = f"its {path}" if path else "it"
                raise ArgumentError(f"{self.name}: {part} is in training mode; call .eval() on the module first")
        for path, tensor in self._state():
            if not tensor.is_cpu:
                raise ArgumentError(f"{self.name}: its {path} is on {tensor.device}; call .cpu() on the module first")
            if tensor.dtype in (torch.float16, torch.bfloat16):
                raise ArgumentError(f"{self.name}: its {path} is {tensor.dtype}; call .float() on the module first")

    def _state(self) -> list[tuple[str, Any]]:
        return [*self.module.named_parameters(), *self.module.named_buffers()]

    def _state_digest(self) -> list[Hashable]:
        """Returns a hash of each parameter and buffer, by which a later export can tell that they have changed."""
        return [digest(x.numpy(force=True)) for _, x in self._state()]


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Wraps the module as a function from a list of tensors to a list of tensors, with its other arguments fixed.

    Exporting this wrapper gives the ONNX model's inputs and outputs the order that motune uses.
    """

    def __init__(self, source: Source, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.module, self.training = source.module, False
        self._map = functools.partial(source.parameters.map_all, args=args, kwargs=kwargs)

    def forward(self, tensors: list[Any]) -> list[Any]:
        args, kwargs = self._map(filler(tensors))
        return [x for x in pytree.tree_leaves(self.module(*args, **kwargs)) if isinstance(x, torch.Tensor)]


def _rebuild(structure: Any, found: Sequence[Any], tensors: list[Any]) -> Any:
    """Rebuilds a result from its pytree `structure` and its leaves `found`, with the next tensor for each `...`."""
    return structure.unflatten(map_leaves(filler(tensors), found))


def _copies(call: Call) -> list[Any]:
    """Returns a separate tensor for each input. The exporter would treat one tensor passed twice as a single input."""
    return [torch.from_numpy(np.array(x, x.dtype.newbyteorder("="), order="C")) for x in call.arrays]


def _path_of(node: Any) -> str:
    """Returns the path of the innermost submodule that an ONNX node came from, or "" for the root.

    For a node that the exporter fused, the path comes from the names of its weights.
    """
    # The scopes are the paths of the enclosing modules, outermost first, followed by the FX node's name, which is
    # dropped. The user's module has the path "module" within `_Flat`.
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
    weights = [x.name.rpartition(".")[0] for x in node.inputs if x is not None and x.is_initializer()]
    path: str = next((each for each in (*reversed(scopes), *weights) if f"{each}.".startswith("module.")), "")
    return path.removeprefix("module").removeprefix(".")


@contextlib.contextmanager
def _dynamic_sequence_lengths() -> Iterator[None]:
    """Keeps LSTM and GRU layers as loops for the whole export, so that their sequence length stays dynamic.

    The exporter applies these two patches only in its first stage. Its next stage would unroll the layers, which fixes
    the length.
    """
    from torch.export import _patches

    with contextlib.ExitStack() as stack:
        # Each operator caches its implementation, so the cache is cleared before the patches apply, and after they end.
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            operator._dispatch_cache.clear()
            stack.callback(operator._dispatch_cache.clear)
        stack.enter_context(_patches.register_lstm_while_loop_decomposition())
        stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences the exporter's logs, warnings and printed graphs. If the export fails, its exception has the cause."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
