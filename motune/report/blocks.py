"""Groups a program's sites (matrix products) into a tree of blocks, which the HTML and text reports both show.

Sites that run one after another in the same module, caller or loop form a *block*. Neighbouring blocks with the same
sites and shapes, such as a network's layers, are the *copies* of a *repeat*, which can be *folded*: shown once, with a
count. A block's children are its *parts*. Too long a list of parts is cut into *stretches*, blocks of consecutive
parts, so that each block is quick to read and to lay out.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from motune.report import names, wording
from motune.report.records import ReportFields, Site

#: A block with more than `_MOST_PARTS` parts is cut into stretches of `_STRETCH`.
_MOST_PARTS, _STRETCH = 16, 10
#: The most neighbours that can make up one copy in a repeat, and the fewest sites that are worth folding.
_LONGEST_COPY, _FEWEST_FOLDED = 64, 4


@dataclass(frozen=True)
class Block:
    """A node of the tree: a site if it has no parts, and otherwise a group.

    Inside a folded repeat, one block stands for the corresponding block of every copy.
    """

    name: str
    #: The ids of the block's sites: one tuple for each copy that it stands for, or a single tuple outside a repeat.
    copies: tuple[tuple[int, ...], ...]
    #: A key that is equal for blocks with the same sites and shapes. Repeats are found by it.
    pattern: Hashable
    parts: tuple[Block, ...] = ()
    #: Only a repeat sets these. `folded` is its copies merged into one block, and `times` is their number. The separate
    #: copies are in `parts`.
    folded: Block | None = None
    times: int = 1

    @property
    def ids(self) -> list[int]:
        return [id for copy in self.copies for id in copy]

    def folded_sites(self) -> Iterator[list[int]]:
        """Yields the site ids of each leaf, with repeats folded. A leaf in a repeat has one id from every copy."""
        if not self.parts:
            yield self.ids
        for part in [self.folded] if self.folded else self.parts:
            yield from part.folded_sites()


def outline(report: ReportFields) -> Block:
    """Builds the tree for a whole program, which must have a site, and returns its root."""
    paths = names.paths(report)

    def blocks(sites: Sequence[Site], depth: int) -> Iterator[Block]:
        """Yields the blocks for consecutive sites, grouped by the name at `depth` in their paths.

        A site's path names the loops, callers and modules around it, from the outermost in.
        """
        for head, run in itertools.groupby(sites, lambda site: paths[site.id][depth : depth + 1]):
            if not head:
                yield from map(_site, run)
            elif len(parts := _fold(list(blocks(list(run), depth + 1)))) > 1:
                yield _group(head[0], parts)
            else:
                yield within(head[0], parts[0])

    def within(name: str, only: Block) -> Block:
        """Replaces the group `name`, whose only part is `only`, with that part. A loop stays a group."""
        if name.partition(" ")[0] == names.LOOP:
            return _group(name, [only])
        code = report.sites[only.ids[0] - 1].code
        # For source code, a site or a repeat keeps its name, and an inner group takes the outer group's name.
        if not names.node_operator(code):
            return replace(only, name=name) if only.parts and not only.folded else only
        # For a model's node, the module's name replaces a bare operator (`MatMul`), and is prefixed to any other name.
        return replace(only, name=name if only.name == names.node_operator(code) else f"{name}.{only.name}")

    return _group(report.program, _fold(list(blocks(report.sites, 0))))


def _site(site: Site) -> Block:
    """Returns the leaf block for a site.

    Two nodes of a model have equal patterns if they agree in shape, operator and innermost module, ignoring digits. Two
    other sites must agree in shape and line of code.
    """
    if operator := names.node_operator(site.code):
        module = re.sub(r"\d+", "", "".join(names.modules(site.code)[-1:]))
        return Block(operator, ((site.id,),), (operator, module, site.shape))
    return Block(wording.place(site.source), ((site.id,),), (site.source or site.id, site.code, site.shape))


def _group(name: str, parts: Sequence[Block]) -> Block:
    """Returns a block of these parts, which are nested in stretches if they are too many."""
    ids, pattern = tuple(id for part in parts for id in part.ids), tuple(part.pattern for part in parts)
    while len(parts) > _MOST_PARTS:
        parts = [_stretch(parts[start : start + _STRETCH]) for start in range(0, len(parts), _STRETCH)]
    return Block(name, (ids,), pattern, tuple(parts))


def _stretch(parts: Sequence[Block]) -> Block:
    return _group(f"sites {parts[0].ids[0]}-{parts[-1].ids[-1]}", parts) if parts[1:] else parts[0]


def _fold(parts: Sequence[Block]) -> list[Block]:
    """Replaces each run of repeating neighbours with one repeat. At each start, the longest run wins."""
    # Patterns are deeply nested tuples, so they are numbered to make comparing them cheap.
    numbers: dict[Hashable, int] = {}
    patterns = [numbers.setdefault(part.pattern, len(numbers)) for part in parts]

    def times(start: int, length: int) -> int:
        copy, count = patterns[start : start + length], 1
        while patterns[start + count * length : start + (count + 1) * length] == copy:
            count += 1
        return count

    result, start = [], 0
    while start < len(parts):
        lengths = range(1, min(_LONGEST_COPY, (len(parts) - start) // 2) + 1)
        runs = [(length, count) for length in lengths if (count := times(start, length)) > 1]
        length, count = max(runs, key=lambda run: run[0] * run[1], default=(1, 1))
        run = parts[start : start + length * count]
        if count > 1 and sum(len(part.ids) for part in run) >= _FEWEST_FOLDED:
            result.append(_repeat(run, length))
        else:
            result += run
        start += len(run)
    return result


def _repeat(run: Sequence[Block], length: int) -> Block:
    """Returns the repeat block for a run of parts, in which every `length` consecutive parts are one copy."""
    starts = enumerate(range(0, len(run), length), 1)
    copies = run if length == 1 else [_group(f"block {n}", _fold(run[start : start + length])) for n, start in starts]
    folded = _merged(copies)
    # Merging `block 1` and `block 2` gives the name `block *`, and the repeat is called `block`.
    return replace(_group(folded.name.removesuffix(" *"), copies), folded=folded, times=len(copies))


def _merged(copies: Sequence[Block]) -> Block:
    """Merges blocks of the same structure, part by part, into one that stands for them all."""
    folded = [copy.folded for copy in copies if copy.folded]
    return replace(
        copies[0],
        name=names.shared_name([copy.name for copy in copies]),
        copies=tuple(ids for copy in copies for ids in copy.copies),
        parts=tuple(map(_merged, zip(*(copy.parts for copy in copies), strict=True))),
        folded=_merged(folded) if folded else None,
    )
