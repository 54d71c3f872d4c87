"""Re-exports the public API with which a plug-in adds a compiler pass, a precision level or a search strategy.

`docs/passes.md` shows how to write a plug-in, and which attributes are public.
"""

from motune.ir.control import rewrite_all
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    MatMul,
    Reduce,
    Reshape,
    Select,
    Slice,
    Transpose,
    Update,
    View,
)
from motune.levels import BlockedLevel, register_level
from motune.passes.manager import Context, Pass, register
from motune.search.state import Search
from motune.search.strategies import register_strategy

__all__ = [
    "BlockedLevel",
    "Broadcast",
    "Builder",
    "Cast",
    "Constant",
    "Context",
    "Elementwise",
    "Graph",
    "MatMul",
    "Op",
    "Pass",
    "Reduce",
    "Reshape",
    "Search",
    "Select",
    "Slice",
    "Transpose",
    "Update",
    "View",
    "register",
    "register_level",
    "register_strategy",
    "rewrite_all",
]
