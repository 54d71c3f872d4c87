"""A program's sites as a tree of blocks, in which repeated blocks are folded. The page and the text both show it.

Sites that run one after another in the same module, caller or loop form a block. Neighbours with the same sites and
shapes, such as a network's layers, form a repeat. A long list that has neither is cut into stretches, so that no
block has more parts than a reader can take in, or than can be laid out quickly.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from motune.report import names, wording
from motune.report.records import ReportFields, Site

_MOST_PARTS, _STRETCH = 16, 10
#: The most neighbours that can make up one copy in a repeat, and the fewest sites that are worth folding.
_LONGEST_COPY, _FEWEST_FOLDED = 64, 4


@dataclass(frozen=True)
class Block:
    """A site if it has no parts, and else a group. Within a folded repeat, it stands for its like in every copy."""

    name: str
    #: The ids of its sites, for each copy that it stands for.
    copies: tuple[tuple[int, ...], ...]
    #: Equal for blocks that have the same sites and shapes.
    pattern: Hashable
    parts: tuple[Block, ...] = ()
    #: For a repeat, all its copies as one block, and their number.
    folded: Block | None = None
    times: int = 1

    @property
    def ids(self) -> list[int]:
        return [id for copy in self.copies for id in copy]

    def folded_sites(self) -> Iterator[list[int]]:
        """The ids of its sites, with those together that have the same place in the copies of a repeat."""
        if not self.parts:
            yield self.ids
        for part in [self.folded] if self.folded else self.parts:
            yield from part.folded_sites()


def outline(report: ReportFields) -> Block:
    """The whole program, which must have a site."""
    paths = names.paths(report)

    def blocks(sites: Sequence[Site], depth: int) -> Iterator[Block]:
        for head, run in itertools.groupby(sites, lambda site: paths[site.id][depth : depth + 1]):
            if not head:
                yield from map(_site, run)
            elif len(parts := _fold(list(blocks(list(run), depth + 1)))) > 1:
                yield _group(head[0], parts)
            else:
                yield within(head[0], parts[0])

    def within(name: str, only: Block) -> Block:
        """A group of one part is that part, under a longer name. A loop keeps its frame."""
        if name.partition(" ")[0] == names.LOOP:
            return _group(name, [only])
        code = report.sites[only.ids[0] - 1].code
        if not names.node_operator(code):
            return replace(only, name=name) if only.parts and not only.folded else only
        return replace(only, name=name if only.name == names.node_operator(code) else f"{name}.{only.name}")

    return _group(report.program, _fold(list(blocks(report.sites, 0))))


def _site(site: Site) -> Block:
    if operator := names.node_operator(site.code):
        module = re.sub(r"\d+", "", "".join(names.modules(site.code)[-1:]))
        return Block(operator, ((site.id,),), (operator, module, site.shape))
    return Block(wording.place(site.source), ((site.id,),), (site.source or site.id, site.code, site.shape))


def _group(name: str, parts: Sequence[Block]) -> Block:
    ids, pattern = tuple(id for part in parts for id in part.ids), tuple(part.pattern for part in parts)
    while len(parts) > _MOST_PARTS:
        parts = [_stretch(parts[start : start + _STRETCH]) for start in range(0, len(parts), _STRETCH)]
    return Block(name, (ids,), pattern, tuple(parts))


def _stretch(parts: Sequence[Block]) -> Block:
    return _group(f"sites {parts[0].ids[0]}-{parts[-1].ids[-1]}", parts) if parts[1:] else parts[0]


def _fold(parts: Sequence[Block]) -> list[Block]:
    """The parts, with each run of equal neighbours as one repeat. The run that covers most parts wins."""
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
    starts = enumerate(range(0, len(run), length), 1)
    copies = run if length == 1 else [_group(f"block {n}", _fold(run[start : start + length])) for n, start in starts]
    folded = _merged(copies)
    return replace(_group(folded.name.removesuffix(" *"), copies), folded=folded, times=len(copies))


def _merged(copies: Sequence[Block]) -> Block:
    folded = [copy.folded for copy in copies if copy.folded]
    return replace(
        copies[0],
        name=names.shared_name([copy.name for copy in copies]),
        copies=tuple(ids for copy in copies for ids in copy.copies),
        parts=tuple(map(_merged, zip(*(copy.parts for copy in copies), strict=True))),
        folded=_merged(folded) if folded else None,
    )
