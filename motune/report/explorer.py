"""Builds the JSON from which the HTML report's script draws the graph, the table of sites and a site's panel.

A *site* is one matrix product, and a *level* is a precision at which it can run. The graph shows the tree of *blocks*
from `blocks.py`, in which a *repeat* is a run of identical *copies*, such as a network's layers, that can be folded
into one. A block's children are its *parts*, and a *closed* block is drawn as a single box. A *strip* is a label above
a site's box that names the operators before the site. Every number is formatted here, and not by the script, so that
the whole page has one notation.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import networkx as nx

from motune.report import advice, glossary, layout, names, wording
from motune.report.blocks import Block, outline
from motune.report.charts import bar_length
from motune.report.palette import colour, count_levels, rank
from motune.report.records import ReportFields, Site
from motune.report.wording import printable

Json = dict[str, Any]

#: In pixels: the size of a closed block, and the height of a strip.
_WIDTH, _HEIGHT, _STRIP = 184, 44, 18
#: A block with more edges than this is drawn with their transitive reduction.
_FEW_EDGES = 12
#: The strip has room for few names, so these uninformative operators come last.
_ARITHMETIC = ("add", "sub", "subtract", "mul", "multiply", "div", "divide", "negative")


class Explorer:
    """Converts a report into the data of the page's interactive views.

    `report.sites` must not be empty. The page of a program with no matrix product leaves these views out.
    """

    def __init__(self, report: ReportFields) -> None:
        self._report, self._names = report, names.distinct_names(report.sites)
        self._seconds = sum(site.seconds or 0 for site in report.sites)
        #: Whether the report has each site's share of the output error. If not, the views show its local error.
        self.has_shares = any(site.error_share for site in report.sites)
        self._worst_error = max(site.error or 0 for site in report.sites)
        self._keys, self._root = itertools.count(), outline(report)
        # A site has a strip if any of its copies does, so that they are drawn alike.
        # `folded_sites` yields one group of ids per site of the folded tree: that site's id in each copy of a repeat.
        groups = self._root.folded_sites()
        self._with_strips = {id for ids in groups if any(site.operators for site in self._sites(ids)) for id in ids}

    def data(self) -> Json:
        """Returns the levels' styles, each site's details, the table's rows with repeats folded, and the block tree.

        The key "folded" here is those rows. In a block of the tree, it is the one block that stands for all the copies.
        """
        return {
            "levels": {printable(name): _level(name) for name in sorted(self._report.levels, key=rank)},
            "sites": [self._site(site) for site in self._report.sites],
            "folded": [self._row(ids) for ids in self._root.folded_sites()],
            "root": self._block(self._root, is_repeated=False),
        }

    def _sites(self, ids: Iterable[int]) -> list[Site]:
        return [self._report.sites[id - 1] for id in ids]

    def _totals(self, ids: Sequence[int]) -> Json:
        """Returns the totals that a box or a table row shows for these sites: levels, time, error and tags.

        `time` and `error` are each a pair of a text and a share from 0 to 1, by which the script sorts and colours.
        """
        sites = self._sites(ids)
        seconds = wording.total(site.seconds for site in sites)
        if self.has_shares:
            share = wording.total(site.error_share for site in sites)
            error = wording.percent(share), bar_length(share, 1)
        else:
            own = max((site.error for site in sites if site.error is not None), default=None)
            error = wording.error(own), bar_length(own, self._worst_error)
        # "silent": the site's error had no visible effect on the metric in any sample, so its level rests on an
        # assumption. "corrected": a loop or a solve refines the site's result.
        tags = ["silent"] if any(site.assumption for site in sites) else []
        if any(site.correction for site in sites):
            tags.append("corrected")
        return {
            "ids": ids,
            "levels": count_levels(printable(site.level) for site in sites),
            "time": (wording.duration(seconds), bar_length(seconds, self._seconds)),
            "error": error,
            "tags": tags,
        }

    def _row(self, ids: Sequence[int]) -> Json:
        """Returns the table's row for one site, or for the corresponding sites of all the copies in a repeat."""
        sites = self._sites(ids)
        return self._totals(ids) | {
            "name": names.shared_name([self._names[id] for id in ids]),
            # `modules` is not empty if `code` is a model's node with a path, as in `MatMul /encoder/layer.0/MatMul`.
            # The row's name is made from that path, so the code is left out.
            "code": "" if names.modules(sites[0].code) else printable(sites[0].code),
            "shape": wording.product(sites[0].shape),
            # The time at the most accurate level, on the same scale as "time".
            "full": bar_length(sum(site.full_seconds for site in sites), self._seconds),
        }

    def _site(self, site: Site) -> Json:
        """Returns a site's table row, extended with what its panel shows."""
        has_share = self.has_shares and site.error_share is not None
        # A "kept" loop was compiled as a loop and not unrolled, so `executions` counts only one iteration.
        per_iteration = " in each iteration of its loop" if names.is_in_kept_loop(site) else ""
        facts = {
            # `spelling` is the level's name with any options, such as `sr4{indexes=4}`.
            "Level": f"{site.spelling}: {glossary.level(site.level)}",
            "Why not faster": site.reason,
            "Corrected": site.correction,
            "Assumed": site.assumption,
            "Causes": f"{wording.percent(site.error_share)} of the output error" if has_share else None,
            "Batch": wording.shape(site.shape[:-3]),
            "M×K×N": wording.shape(site.shape[-3:]),
            "Runs": wording.count(site.executions, "time") + per_iteration,
            "Kernel": site.kernel,
            # `reads` has the ids of the sites whose results flow into this one.
            "Carries": "its own result from one run to the next" if site.id in site.reads else None,
            "Follows": ", ".join(site.operators),
        }
        candidates = [
            {
                "level": printable(each.level),
                "figures": [
                    wording.duration(each.seconds),
                    wording.error(each.error),
                    wording.error(each.output_error),
                ],
            }
            for each in site.candidates
        ]
        return self._row([site.id]) | {
            "source": printable(f"{wording.place(site.source)}  {site.code}" if site.source else site.code),
            "reads": [id for id in site.reads if id != site.id],
            "facts": [(label, printable(text)) for label, text in facts.items() if text],
            "candidates": candidates,
        }

    def _block(self, block: Block, is_repeated: bool) -> Json:
        """Returns a block's subtree, with the layout of each group's parts. `closed` is its size as a single box."""
        fields = self._totals(block.ids) | {"key": next(self._keys), "name": printable(block.name)}
        fields["closed"] = self._size(block)
        if not block.parts:
            # The strip shows the last copy's operators. The first copy is atypical: it may follow an embedding, say.
            site = self._report.sites[block.ids[-1] - 1]
            operators = sorted(site.operators, key=lambda name: name.lower() in _ARITHMETIC)
            strip = printable(", ".join(operators) or "no operator") if site.id in self._with_strips else ""
            return fields | {"operators": strip, "executions": site.executions}
        is_repeated = is_repeated or block.folded is not None
        drawing = layout.draw(tuple(map(self._size, block.parts)), self._edges(block, is_repeated))
        fields |= {"parts": [self._block(each, is_repeated) for each in block.parts], **dataclasses.asdict(drawing)}
        return fields | ({"folded": self._block(block.folded, True), "times": block.times} if block.folded else {})

    def _size(self, block: Block) -> layout.Point:
        has_strip = not block.parts and block.ids[0] in self._with_strips
        return _WIDTH, _HEIGHT + (_STRIP if has_strip else 0)

    def _edges(self, block: Block, is_repeated: bool) -> tuple[layout.Edge, ...]:
        """Returns the data-flow edges between a block's parts, as pairs of their indices.

        An edge that a longer path implies is dropped in a crowded block. It is also dropped inside a repeat, so that
        all the copies are drawn alike.
        """
        # In a folded repeat, a part has one tuple of site ids for each copy. The first copy's edges stand for all.
        owners = {id: index for index, each in enumerate(block.parts) for id in each.copies[0]}
        edges = {(owners[id], owners[site.id]) for site in self._sites(owners) for id in site.reads if id in owners}
        # A transitive reduction needs an acyclic graph, so edges to later and to earlier parts are reduced separately.
        forward, backward = ([(a, b) for a, b in edges if sign * a < sign * b] for sign in (1, -1))
        if is_repeated or len(forward) + len(backward) > _FEW_EDGES:
            forward, backward = (list(nx.transitive_reduction(nx.DiGraph(each)).edges) for each in (forward, backward))
        return tuple(sorted(forward + backward))


def _level(name: str) -> Json:
    """Returns a level's colours, its description, and how to pin a site to this level.

    The pins are the texts of `pin=` in Python and of `--pin` on the command line, with `{site}` for the site's id.
    """
    pins = [printable(text) for text in advice.pin_texts("{site}", name)]
    return {"fill": colour(name).fill, "ink": colour(name).ink, "meaning": glossary.level(name), "pins": pins}
