"""Gives the sites (matrix products) of a report their display names, and finds the groups that enclose each.

A site's `code` is one of three things: a line of source for a Python function, a node's operator and name for an ONNX
or PyTorch model, or a call stack joined by ` < ` for an external command. Its `scope` names the compiled loops and the
function around it. From those two fields comes the site's *path*: the loops, callers and modules that enclose it.
`blocks.py` builds the report's tree from the paths.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import networkx as nx

from motune.report import wording
from motune.report.records import ReportFields, Site

#: The first word in the name of every loop.
LOOP = "loop"
#: Matches the `code` of a model's node, an operator and a name, as in `MatMul /encoder/layer.0/query/MatMul`.
_NODE = re.compile(r"([A-Z]\w*)(?: (\S+))?")
#: Matches one module in a node's name, between dots or slashes. An index stays with its list, as in `layer.0`.
_MODULE = re.compile(r"[^./]+(?:[./]\d+(?![^./]))*")


def node_operator(code: str) -> str | None:
    """Returns the operator of a model's node, or None for a line of code."""
    return match[1] if (match := _NODE.fullmatch(code)) else None


def modules(code: str) -> tuple[str, ...]:
    """Returns the modules around a model's node, from the outermost in, without the node's own name that ONNX adds."""
    match = _NODE.fullmatch(code)
    if not (match and match[2]):
        return ()
    path = tuple(_MODULE.findall(match[2]))
    return path[:-1] if path and re.fullmatch(rf"{match[1]}(_\d+)?", path[-1]) else path


def name(source: str, code: str) -> str:
    """Returns a site's modules, as in `encoder.layer.0.query`, or else its file and line."""
    return wording.printable(".".join(modules(code))) or wording.place(source)


def distinct_names(sites: Sequence[Site]) -> dict[int, str]:
    """Returns a unique name for each site id. Sites that share a module or a line are numbered: `model.py:12 #2`."""
    plain = {site.id: name(site.source, site.code) for site in sites}
    totals, seen, names = Counter(plain.values()), Counter[str](), {}
    for id, text in plain.items():
        seen[text] += 1
        names[id] = text if totals[text] == 1 else f"{text} #{seen[text]}"
    return names


def shared_name(names: Sequence[str]) -> str:
    """Returns one name, such as `layer.*.query`, for several that differ only in numbers, or else the first."""
    # The even pieces are the text between the numbers, and the odd pieces are the numbers.
    pieces = [re.split(r"(\d+)", text) for text in names]
    if any(each[::2] != pieces[0][::2] for each in pieces):
        return names[0]
    columns = zip(*pieces, strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns).removesuffix(" #*")


def paths(report: ReportFields) -> dict[int, tuple[str, ...]]:
    """Returns, by site id, the names of the loops, functions and modules around the site, from the outermost in."""
    loops = _unrolled_loops(report.sites)

    def path(site: Site) -> tuple[str, ...]:
        # A frame such as `solver+0x11d5` has no source line, and is skipped.
        callers = [frame for frame in reversed(site.code.split(" < ")) if frame and "+0x" not in frame]
        return (*loops.get(site.id, ()), *site.scope, *(callers if report.is_command else modules(site.code)))

    return {site.id: path(site) for site in report.sites}


def is_in_kept_loop(site: Site) -> bool:
    """Whether the site is in a loop that was compiled as a loop, and not unrolled."""
    return any(name.partition(" ")[0] == LOOP for name in site.scope)


def _unrolled_loops(sites: Sequence[Site]) -> dict[int, tuple[str]]:
    """Returns, by site id, a name for the unrolled loop that the site was in, if any.

    Tracing leaves no record of such a loop, so it is inferred from a cycle of sites that read each other's results. The
    loop is taken to hold every site from the cycle's least id to its greatest.
    """
    flow = nx.DiGraph([(source, site.id) for site in sites for source in site.reads])
    in_kept_loops = {site.id for site in sites if is_in_kept_loop(site)}
    cycles = (ids for ids in nx.strongly_connected_components(flow) if len(ids) > 1 and not ids & in_kept_loops)
    spans = (range(min(ids), max(ids) + 1) for ids in cycles)
    return {id: (f"{LOOP} of sites {span[0]}-{span[-1]}",) for span in spans for id in span}
