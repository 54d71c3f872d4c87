"""Finds the compiled variant of a tuned program that can take a call, and compiles one if there is none.

A *variant* is the program compiled from one graph, under the *plan*: the precisions that tuning chose. A call's
*signature* is its shapes, dtypes and static arguments. Its *dimensions* are the arrays' extents and the int arguments,
and its *family* is the rest of the signature. A dimension becomes a *named size*, a symbol that the machine code reads
in each call, if it is declared dynamic or once it has had two values. A variant with named sizes is called *general*.
If a program cannot have named sizes, each signature is compiled separately. `Tuned.__call__` is the main user.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from motune import frontends
from motune.driver.variants import Variant
from motune.errors import ArgumentError, needing_memory
from motune.frontends.dimensions import (
    Declaration,
    Dimension,
    Extents,
    Pattern,
    contradiction,
    declared,
    extents_of,
    split_signature,
)
from motune.frontends.program import Call, Program
from motune.ir.analysis.sites import sites
from motune.ir.graph import Graph
from motune.ir.ops import Append
from motune.ir.plan import LEVEL
from motune.ir.sizes import assuming, is_symbolic
from motune.ir.sizes.conditions import MAX_VALUE
from motune.passes.split_sites import FEW_ROWS

#: How many signatures are remembered besides the samples', and how many general variants are kept.
MAX_CACHED = 64


class General:
    """A general variant, with the family of calls that it takes.

    `pattern` has each dimension as a number or an expression of named sizes, such as `(n, 768)`.
    """

    def __init__(self, program: Program, family: Hashable, variant: Variant) -> None:
        self.family, self.variant = family, variant
        self.pattern = Pattern(frontends.extents(program, variant.capture), variant.prepared.sizes)
        #: How many dimensions are symbolic.
        self.breadth = sum(map(is_symbolic, self.pattern.extents))

    def symbolic(self, dimensions: Iterable[Dimension]) -> set[Dimension]:
        """Given all the dimensions of a call in this family, in order, returns those that are symbolic here."""
        return {each for each, extent in zip(dimensions, self.pattern.extents, strict=True) if is_symbolic(extent)}


class Dispatcher:
    """Maps the signatures of one program to its variants, and compiles new ones under the first variant's plan.

    Its tables are replaced and never mutated, so it needs no lock, which a fork could inherit while held. If two
    threads race, one variant is lost, and is compiled again when it is next needed.
    """

    def __init__(
        self, program: Program, variants: Mapping[Hashable, Variant | None], dynamic: Sequence[Declaration] = ()
    ) -> None:
        first = next(iter(variants.values()))
        assert first
        self.program, self.first, self.declarations = program, first, dynamic
        #: The variant for each signature so far, oldest first. The value is None for a signature that was loaded from a
        #: file and is served by a general variant, until its first call.
        self.known = dict(variants)
        #: The variants of the samples' signatures, or those loaded for one signature each. They are never dropped.
        self.fixed = {signature: each for signature, each in variants.items() if each}
        #: The general variants, ordered by their number of symbolic dimensions, since fewer give faster kernels.
        self.general: list[General] = []
        self._oldest_first: list[General] = []
        #: For each family that cannot have named sizes, the reason.
        self.refusals: dict[Hashable, str] = {}
        #: How many entries at the start of `known` are never evicted.
        self._kept = max(place for place, each in enumerate(variants.values(), 1) if each)

    @property
    def listed(self) -> dict[Hashable, Variant | None]:
        """The signatures to save or export: `known`, with its `fixed` variant wherever a general one has taken over."""
        return self.known | self.fixed

    def general_in(self, family: Hashable) -> list[General]:
        """Returns the general variants of one family, in the order in which they are tried."""
        return [each for each in self.general if each.family == family]

    def variant(self, call: Call) -> Variant:
        """Finds or compiles the variant for a call that `known` has no variant for, and adds it to `known`."""
        with needing_memory(f"compile {self.program.name} for these arguments"):
            return self._remember(call, next(self.matches(call.signature), None) or self._compile(call))

    def replace(self, failed: Variant, call: Call) -> None:
        """Remembers another variant for a call whose sizes failed a run-time condition of the variant `failed`.

        It takes the next general variant that fits, or else compiles a new variant. But if `failed` was traced at these
        very sizes, a new general variant would fail in the same way, so the exact signature is compiled.
        """
        matches = [*self.matches(call.signature)]
        graphs = [each.prepared for each in matches]
        # The failed variant is not among the matches if it has been dropped since.
        later = matches[graphs.index(failed.prepared) + 1 :] if failed.prepared in graphs else matches
        was_made_for_call = dict(failed.prepared.sizes.values) == failed.sizes
        self._remember(
            call, self._compile_static(call) if was_made_for_call else later[0] if later else self._compile(call)
        )

    def matches(self, signature: Hashable) -> Iterator[Variant]:
        """Yields each general variant that fits a signature, with its named sizes bound to the signature's values."""
        family, numbers = split_signature(signature)
        for each in self.general_in(family):
            if values := each.pattern.match(numbers):
                yield replace(each.variant, sizes=values)

    def add(self, general: General) -> None:
        """Adds a general variant, and drops the oldest if there are too many."""
        self._oldest_first = [*self._oldest_first, general][-MAX_CACHED:]
        self.general = sorted(self._oldest_first, key=lambda each: each.breadth)
        if any(isinstance(op.operator, Append) for op in general.variant.prepared.ops):
            # `Append` extends a decoder's key-value cache in place, but only in a general variant. So the general
            # variants take over the samples' signatures too.
            self.known = self.known | {key: found for key in self.fixed if (found := next(self.matches(key), None))}

    def ensure_general(self, call: Call, symbolic_ones: bool, is_lazy: bool = False) -> None:
        """Tries to make a general variant with a named size for each dynamic dimension of this call, if none exists.

        An extent of 1 stays a plain number, since a single row has special kernels, unless `symbolic_ones` asks for a
        named size there too. With `symbolic_ones` or `is_lazy`, the variant is compiled only when it is first called.
        """
        family, numbers = split_signature(call.signature)
        extents = extents_of(self.program.leaves(call))
        names = self._names(call, extents, symbolic_ones)
        for each in self.general_in(family):
            if each.pattern.match(numbers):
                named = each.symbolic(extents)
                if named == names.keys() or (symbolic_ones and named >= names.keys()):
                    return
        self._generalise(call, names, is_lazy=is_lazy or symbolic_ones)

    def dynamic(self, call: Call, extents: Extents) -> dict[Dimension, str]:
        """Returns the dimensions that are declared dynamic, or that had another value in this family before.

        Each maps to its declared name, or to "" if it has none. Dimensions with the same name are meant to be equal.
        """
        family, numbers = split_signature(call.signature)
        seen = [theirs for kind, theirs in map(split_signature, self.known) if kind == family]
        seen += [each.pattern.extents for each in self.general_in(family)]
        changed = {x: "" for x, n, *others in zip(extents, numbers, *seen, strict=True) if {*others} - {n}}
        own = declared(self.declarations, extents)
        if cause := contradiction(own, extents):
            raise ArgumentError(f"{self.program.name}: {cause}; pass arrays that agree, or declare two names")
        # Later entries win: the user's names override the names that a model, such as an ONNX file, declares.
        names = changed | declared(self.program.dynamic, extents) | own
        return {each: names[each] for each in extents if each in names}

    def _names(self, call: Call, extents: Extents, symbolic_ones: bool) -> dict[Dimension, str]:
        """Returns the dynamic dimensions whose values in this call allow a named size. An empty axis never does."""

        def can_name(each: Dimension) -> bool:
            # The least value is 0 for an int argument, and 2 for an axis, or 1 with `symbolic_ones`.
            return (0 if each.axis is None else 1 if symbolic_ones else 2) <= extents[each] <= MAX_VALUE

        return {each: name for each, name in self.dynamic(call, extents).items() if can_name(each)}

    def _compile(self, call: Call) -> Variant:
        """Compiles a general variant for the call if it can, and otherwise a variant for its exact signature."""
        names = self._names(call, extents_of(self.program.leaves(call)), symbolic_ones=False)
        return self._generalise(call, names, is_lazy=False) or self._compile_static(call)

    def _compile_static(self, call: Call) -> Variant:
        """Compiles a variant for the call's exact signature."""
        try:
            return self.first.compiler.compile(frontends.capture_checked(self.program, call))
        except ArgumentError as error:
            # A model's names for its axes are not enforced, but a clash between them best explains this failure.
            extents = extents_of(self.program.leaves(call))
            if cause := contradiction(declared(self.program.dynamic, extents), extents):
                raise ArgumentError(f"{self.program.name}: {cause}; pass arrays that agree. {error}") from None
            raise

    def _generalise(self, call: Call, names: Mapping[Dimension, str], is_lazy: bool) -> Variant | None:
        """Returns a variant for this call with named sizes for these dimensions, or None if that is not possible.

        If the program needs the actual value of every such dimension, the variant has no named size left, and is not
        general. If tracing or compiling with named sizes fails, the cause goes into `refusals`, and the result is a
        variant for the exact signature. With `is_lazy`, no code is compiled yet, and a failure just gives None.
        """
        family, compiler = split_signature(call.signature)[0], self.first.compiler
        if not names or family in self.refusals or not compiler.takes_sizes:
            return None
        try:
            if not (capture := frontends.capture_sized(self.program, call, names)):
                return None
            variant = Variant(compiler, capture, prepared := compiler.prepare(capture))
            self._require_planned_sites(prepared)
            general = General(self.program, family, variant) if prepared.sizes else None
            if not is_lazy:
                variant.compile()
        except Exception as error:
            # A user's pass may know nothing of named sizes, and so may raise any kind of exception.
            if is_lazy:
                return None
            # If the call itself is at fault, this raises, and its family is not blamed.
            variant = self.known.get(call.signature) or self._compile_static(call)
            self.refusals = self.refusals | {family: str(error)}
            return None if variant.sizes else variant
        if general:
            self.add(general)
        return replace(variant, sizes=dict(prepared.sizes.values) or None)

    def _require_planned_sites(self, prepared: Graph) -> None:
        """Raises if named sizes have changed the key of a tuned matrix product, so that the plan would miss it.

        The plan looks up a product's precision by the key of its *site*, its place in the source. The key depends on
        which operands are constants, and a value that is computed from a named size is not a constant.
        """
        # `FEW_ROWS` marks the half of a split site that has few rows. Both halves count as the same site here.
        planned = {key.removesuffix(FEW_ROWS) for key in self.first.compiler.plan.of_kind(LEVEL)}
        with assuming(prepared.sizes):
            ours, theirs = ({x.key.removesuffix(FEW_ROWS) for x in sites(y)} for y in (prepared, self.first.prepared))
        # A key has changed if this graph has a key never seen before, and lacks a planned key of the first graph.
        if ours - planned - theirs and (theirs & planned) - ours:
            raise ArgumentError("with named sizes, a product is no longer the site that was tuned")

    def _remember(self, call: Call, variant: Variant) -> Variant:
        """Adds the variant to `known`. Past `MAX_CACHED` entries, it evicts the oldest that is not permanent."""
        known = self.known | {call.signature: variant}
        if len(known) > self._kept + MAX_CACHED:
            del known[[*known][self._kept]]
        self.known = known
        return variant
