"""Finds the variables of a function that may be read again after each of its statements.

Only those need a value where two ways meet, so the rest may differ in type, or be set on one way alone.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class _Exits(NamedTuple):
    """What is live where a `break` and a `continue` lead."""

    on_break: Names = Names()
    on_continue: Names = Names()


def own_nodes(*nodes: ast.AST) -> Iterator[ast.AST]:
    """The nodes and their descendants, but for the insides of nested functions and the targets of comprehensions."""
    for node in nodes:
        yield node
        children = [node.iter, *node.ifs] if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
        yield from () if isinstance(node, SCOPES) else own_nodes(*children)


def bound(*nodes: ast.AST) -> Iterator[str]:
    """The names that these statements assign or delete."""
    for node in own_nodes(*nodes):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                yield name
            case ast.alias(name, alias):
                yield alias or name.partition(".")[0]
            case ast.MatchMapping(rest=str(name)):
                yield name
            case _ if getattr(node, "name", None):
                yield vars(node)["name"]


def read(*nodes: ast.AST) -> Names:
    everything = [each for node in nodes for each in ast.walk(node)]
    updated = {each.target for each in everything if isinstance(each, ast.AugAssign)}
    names = (each for each in everything if isinstance(each, ast.Name))
    return Names(each.id for each in names if each in updated or not isinstance(each.ctx, ast.Store))


class Liveness:
    def __init__(self, function: ast.FunctionDef) -> None:
        nodes = [*own_nodes(*function.body)]
        # A closure or a handler may read its names at any time, and so may whoever owns a name that is not local.
        anytime = [x for x in nodes if isinstance(x, (*SCOPES, ast.GeneratorExp, ast.ExceptHandler))]
        final = [each for x in nodes if isinstance(x, ast.Try) for each in x.finalbody]
        self._always = read(*anytime, *final).union(*(x.names for x in nodes if isinstance(x, ast.Nonlocal)))
        #: After each statement; and for a loop, also at the start of each turn.
        self.after: dict[ast.stmt, Names] = {}
        self.around: dict[ast.stmt, Names] = {}
        self.at_end = self._always
        self._block(function.body, self._always, _Exits())

    def _block(self, statements: Sequence[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(statements):
            self.after[statement] = live
            live = self._before(statement, live, exits) | self._always
        return live

    def _before(self, statement: ast.stmt, live: Names, exits: _Exits) -> Names:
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
        # A `try`, a `with` or a `match` may go from anywhere in it to anywhere else.
        inner = live | read(statement) | exits.on_break | exits.on_continue
        for node in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            for name in () if isinstance(node, SCOPES) else ("body", "orelse", "finalbody"):
                self._block(getattr(node, name, ()), inner, exits)
        return inner if hasattr(statement, "body") or hasattr(statement, "cases") else live | read(statement)

    def _before_loop(self, loop: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        is_for, start = isinstance(loop, ast.For), loop.target if isinstance(loop, ast.For) else loop.test
        head = self._block(loop.orelse, live, exits) | read(start)
        # What a second turn reads first, the first turn does too.
        for _ in range(2):
            head |= self._block(loop.body, head, _Exits(live, head)).difference(bound(start) if is_for else ())
        returns = (node for node in own_nodes(*loop.body) if isinstance(node, ast.Return))
        self.around[loop] = head | live | read(*returns)
        return head | read(loop.iter) if isinstance(loop, ast.For) else head
