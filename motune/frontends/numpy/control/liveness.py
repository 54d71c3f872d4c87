"""Live-variable analysis on a Python function's syntax tree: which variables may be read after each statement.

`syntax.py` runs it before it rewrites a function for tracing. Only live variables need one merged value where
control-flow paths join, so a dead variable may differ in type between paths, or be set on one path alone.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]

#: The nodes that open a scope of their own.
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class _Exits(NamedTuple):
    """The variables that are live at the targets of a `break` and of a `continue`."""

    on_break: Names = Names()
    on_continue: Names = Names()


def own_nodes(*nodes: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes and their descendants, except the insides of nested scopes and the targets of comprehensions."""
    for node in nodes:
        yield node
        children = [node.iter, *node.ifs] if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
        yield from () if isinstance(node, SCOPES) else own_nodes(*children)


def bound(*nodes: ast.AST) -> Iterator[str]:
    """Yields the names that these statements assign or delete."""
    for node in own_nodes(*nodes):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                yield name
            case ast.alias(name, alias):
                yield alias or name.partition(".")[0]
            case ast.MatchMapping(rest=str(name)):
                yield name
            # A `def`, a `class`, an `except ... as name`, or a capture in a `match` pattern.
            case _ if getattr(node, "name", None):
                yield vars(node)["name"]


def read(*nodes: ast.AST) -> Names:
    """Returns the names that these nodes read or delete, nested scopes included."""
    everything = [each for node in nodes for each in ast.walk(node)]
    # The target of `x += 1` is marked as a store, but is read too.
    updated = {each.target for each in everything if isinstance(each, ast.AugAssign)}
    names = (each for each in everything if isinstance(each, ast.Name))
    return Names(each.id for each in names if each in updated or not isinstance(each.ctx, ast.Store))


class Liveness:
    """The live variables of one function, computed backwards over its statements. It errs towards live."""

    def __init__(self, function: ast.FunctionDef) -> None:
        nodes = [*own_nodes(*function.body)]
        # These names are always live: a closure, a handler or a `finally` may read its names at any time, and the
        # enclosing function may read a `nonlocal` name.
        anytime = [x for x in nodes if isinstance(x, (*SCOPES, ast.GeneratorExp, ast.ExceptHandler))]
        final = [each for x in nodes if isinstance(x, ast.Try) for each in x.finalbody]
        self._always = read(*anytime, *final).union(*(x.names for x in nodes if isinstance(x, ast.Nonlocal)))
        #: The variables that are live after each statement.
        self.after: dict[ast.stmt, Names] = {}
        #: For each loop, the variables that are live at the start of an iteration, after the loop, or in a `return`
        #: inside it.
        self.around: dict[ast.stmt, Names] = {}
        #: The variables that are live when the function returns.
        self.at_end = self._always
        self._block(function.body, self._always, _Exits())

    def _block(self, statements: Sequence[ast.stmt], live: Names, exits: _Exits) -> Names:
        """Returns the variables live before some statements, given `live` after them. It fills in `self.after`."""
        for statement in reversed(statements):
            self.after[statement] = live
            live = self._before(statement, live, exits) | self._always
        return live

    def _before(self, statement: ast.stmt, live: Names, exits: _Exits) -> Names:
        """Returns the variables that are live before one statement, given those live after it."""
        match statement:
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.Return() | ast.Raise():
                return read(statement)
            case ast.If(test, body, otherwise):
                return read(test) | self._block(body, live, exits) | self._block(otherwise, live, exits)
            case ast.For() | ast.While():
                return self._before_loop(statement, live, exits)
            case ast.Assign(targets):
                return live.difference(bound(*targets)) | read(statement)
        # Control may jump between any two points of a `try`, a `with` or a `match`, so nothing dies inside one.
        inner = live | read(statement) | exits.on_break | exits.on_continue
        for node in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            for name in () if isinstance(node, SCOPES) else ("body", "orelse", "finalbody"):
                self._block(getattr(node, name, ()), inner, exits)
        return inner if hasattr(statement, "body") or hasattr(statement, "cases") else live | read(statement)

    def _before_loop(self, loop: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        """Returns the variables that are live before a loop, and fills in `around`."""
        # `start` is what each iteration begins with: a `for` loop's target, or a `while` loop's test. `head` has the
        # variables that are live just before that.
        is_for, start = isinstance(loop, ast.For), loop.target if isinstance(loop, ast.For) else loop.test
        head = self._block(loop.orelse, live, exits) | read(start)
        # Two passes reach the fixed point: the first finds every variable that the body reads before setting it, and
        # the second records those as live across the back edge.
        for _ in range(2):
            head |= self._block(loop.body, head, _Exits(live, head)).difference(bound(start) if is_for else ())
        returns = (node for node in own_nodes(*loop.body) if isinstance(node, ast.Return))
        self.around[loop] = head | live | read(*returns)
        return head | read(loop.iter) if isinstance(loop, ast.For) else head
