"""Rewrites the user's functions so that a trace can run their loops and branches more than once, or not at all.

The body of a loop or a branch becomes a *block*: a nested function that shares the variables. The statement becomes a
call of a method of `Flow`, the tracer's object that decides whether to run the block as plain Python or to record it as
a control-flow op. `break`, `continue` and `return` become the value that a block returns.

In outline, `for x in xs: body` becomes:

    def <block>(<item>):
        nonlocal x, ...
        x = <item>
        body
    <jump> = __flow__.for_(statement, xs, <block>, ending)
    if __flow__.is_return(<jump>): return <jump>

`statement` is a tuple of the loop's position and its dead variables, and `ending` describes the code after the loop.
Every statement keeps its position in the source, so errors and reports still name the user's lines.
"""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, cast

from motune.frontends.numpy.control.liveness import SCOPES, Liveness, Names, bound, own_nodes, read
from motune.frontends.numpy.stack import BLOCK, CodeKey, Stack, code_key

#: The builtin through which rewritten code reaches its `Flow`.
FLOW = "__flow__"

#: A function that uses one of these depends on its own frame, and is left as it is.
_FRAME_NAMES = Names(["super", "locals", "vars", "eval", "exec", "dir", "__class__"])
_ITERABLES = ("range", "reversed", "enumerate", "zip")
#: The names of generated variables. They are not valid identifiers, so they cannot clash with the user's.
_JUMP, _ITEM = "<jump>", "<item>"


def rewritten(code: CodeType, stack: Stack) -> CodeType:
    """Returns a function's rewritten code, or the code unchanged if its source is gone or has changed.

    It also registers the file's original code objects with `stack`, which maps positions in blocks back to them.
    """
    old, new = _compiled(code.co_filename, "".join(linecache.getlines(code.co_filename)))
    stack.originals.update(old)
    # Positions in blocks are mapped back by column, which `-X no_debug_ranges` leaves out. The source is unchanged if
    # compiling it gives the very code that is running.
    has_columns = any(column is not None for _, _, column, _ in code.co_positions())
    return new[code_key(code)] if has_columns and old.get(code_key(code)) == code else code


@functools.lru_cache(16)
def _compiled(file: str, text: str) -> tuple[dict[CodeKey, CodeType], dict[CodeKey, CodeType]]:
    """Compiles a file twice, and returns its functions' code by key: as written, and rewritten."""
    try:
        with warnings.catch_warnings(action="ignore"):
            old = compile(tree := ast.parse(text), file, "exec", dont_inherit=True)
            for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
                _FunctionRewriter(function).rewrite()
            new = _renamed(compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True))
    except (SyntaxError, RecursionError):
        return {}, {}
    return {code_key(x): x for x in _functions(old)}, {code_key(x): x for x in _functions(new)}


def _functions(code: CodeType) -> Iterator[CodeType]:
    """Yields the code of each named function and class nested in `code`, but not of lambdas or blocks."""
    for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
        if inner.co_name.isidentifier():
            yield inner
        yield from _functions(inner)


def _renamed(code: CodeType) -> CodeType:
    """Returns the code with the blocks left out of every qualified name, so that the names match the original's."""
    constants = tuple(_renamed(x) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_consts=constants, co_qualname=code.co_qualname.replace(f".<locals>.{BLOCK}", ""))


class _FunctionRewriter:
    """Rewrites the syntax tree of one function in place."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._function, self._nodes = function, [*own_nodes(*function.body)]
        self._globals = Names(name for node in self._nodes if isinstance(node, ast.Global) for name in node.names)

    def rewrite(self) -> None:
        """Moves the function's body into a block, and rewrites its statements.

        A generator, a function that depends on its frame, and one with no loop or branch are left unchanged.
        """
        function, nodes = self._function, self._nodes
        needs_frame = read(function) & _FRAME_NAMES or any(isinstance(x, ast.Yield | ast.YieldFrom) for x in nodes)
        if needs_frame or not any(isinstance(x, ast.For | ast.While | ast.If) or _may_branch(x) for x in nodes):
            return
        self._live = Liveness(function)
        self._locals = Names(bound(*function.body)) - self._globals
        outer = [node for node in nodes if isinstance(node, ast.Nonlocal)]
        own = sorted(self._locals.difference(*(node.names for node in outer)))
        # Whether several paths may reach a `return`, so that their results may need merging.
        returns_early = any(isinstance(x, ast.Return) and (x is not function.body[-1] or _may_branch(x)) for x in nodes)
        live = self._statement_info(function, self._live.at_end)
        block = self._block(self._locals, self._statements(function.body, None))
        # A block's `nonlocal x` needs `x` to be local to the function. The bare annotation `x: 0` does that, and
        # assigns nothing.
        declarations = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(0), None, 1) for name in own]
        call = _flow("function", live, _load(BLOCK), ast.Constant(returns_early))
        function.body = _placed([*outer, *declarations, block, ast.Return(call)], function)

    def _statements(self, statements: Sequence[ast.stmt], defers: bool | None) -> list[ast.stmt]:
        """Rewrites a list of statements.

        `defers` says how to rewrite a `return` among the statements. It is None outside any loop. It is True inside a
        loop: the returned expression becomes a block, evaluated after the loops have ended, so that no loop op has to
        carry the result. It is False inside a `try` or a `with` in a loop, where the expression must run in place.
        """
        return [new for old in statements for new in _placed(self._statement(old, defers), old)]

    def _statement(self, node: ast.stmt, defers: bool | None) -> list[ast.stmt]:
        """Returns the statements that replace one statement.

        A statement that may branch, and that has no `return`, `break` or `continue` out of it, is wrapped in a call of
        `Flow.join`, where its paths merge.
        """
        info, names, escapes = self._statement_info(node, self._live.after[node]), [*bound(node)], _escapes(node)
        is_join = isinstance(node, ast.If | ast.Assert) or bool(getattr(node, "orelse", ())) or _may_branch(node)
        match node:
            case ast.Break() | ast.Continue():
                return [ast.Return(_flow("jump", ast.Constant(type(node).__name__.lower())))]
            case ast.Return(value):
                leave = ast.copy_location(ast.Return(_flow("leave", value or ast.Constant(None))), node)
                return [self._block(names, [leave]), ast.Return(_flow("defer", _load(BLOCK)))] if defers else [leave]
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                # Each block gets fresh declarations from `_block`, and a bare annotation does nothing.
                return [ast.Pass()]
            case ast.AnnAssign(target, value=ast.expr() as value):
                # Python allows no annotation on a `nonlocal` name, so it is dropped.
                new: list[ast.stmt] = [ast.Assign([target], value)]
            case ast.For() | ast.While():
                new = self._loop(node, defers)
            case _:
                new = [node]
                self._descend(node, defers and isinstance(node, ast.If | ast.Match))
        if escapes or not is_join:
            return new
        return [self._block(names, _placed(new, node)), ast.Expr(_flow("join", info, _load(BLOCK)))]

    def _descend(self, node: ast.AST, defers: bool | None) -> None:
        """Rewrites, in place, the bodies nested in a compound statement."""
        for name in () if isinstance(node, SCOPES) else ("body", "orelse", "finalbody"):
            if hasattr(node, name):
                setattr(node, name, self._statements(getattr(node, name), defers))
        for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            self._descend(part, defers)

    def _loop(self, loop: ast.For | ast.While, defers: bool | None) -> list[ast.stmt]:
        """Returns the statements that replace a loop: its blocks, the call of `Flow`, and the handling of its exit."""
        info, names = self._statement_info(loop, self._live.around[loop]), [*bound(loop)]
        after = tuple(sorted(self._live.after[loop] | read(*loop.orelse)))
        # The fields of a `jumps.Ending`: the live variables, whether there is an `else`, and whether this is the
        # outermost loop.
        ending = ast.Constant(cast(Any, (after, bool(loop.orelse), defers is None)))
        body, otherwise = self._statements(loop.body, defers is not False), self._statements(loop.orelse, defers)
        steps: list[ast.stmt]
        if isinstance(loop, ast.For):
            start = _placed([ast.Assign([loop.target], _load(_ITEM))], loop)
            steps, source = [self._block(names, [*start, *body], _ITEM)], _as_items(loop.iter)
        else:
            # The test becomes a block that returns True or False. Every block has the same name, so this one is saved
            # in `<jump>` before the body's block is defined.
            answers: list[ast.stmt] = [ast.Return(_flow("leave", ast.Constant(x))) for x in (True, False)]
            test = _placed([ast.If(loop.test, answers[:1], answers[1:])], loop)
            save = ast.Assign([ast.Name(_JUMP, ast.Store())], _load(BLOCK))
            steps, source = [self._block(names, test), save, self._block(names, body)], _load(_JUMP)
        # Call `for_` or `while_`. Then pass on a `return`, and run the `else` clause if no jump ended the loop.
        call = _flow(type(loop).__name__.lower() + "_", info, source, _load(BLOCK), ending)
        passed_on = ast.If(_flow("is_return", _load(_JUMP)), [ast.Return(_load(_JUMP))], [])
        steps += [ast.Assign([ast.Name(_JUMP, ast.Store())], call), passed_on]
        if otherwise:
            steps.append(ast.If(ast.UnaryOp(ast.Not(), _load(_JUMP)), otherwise, []))
        return steps

    def _statement_info(self, node: ast.stmt, live: Names) -> ast.expr:
        """Builds the tuple of a `jumps.Statement`'s fields: the line, the column and the dead variables."""
        dead: Any = tuple(sorted(self._locals - live))
        return ast.Tuple([ast.Constant(x) for x in (node.lineno, node.col_offset, dead)], ast.Load())

    def _block(self, names: Iterable[str], body: list[ast.stmt], *parameters: str) -> ast.stmt:
        """Builds the definition of a block that runs `body`, and shares `names` with the enclosing function.

        The block starts on its function's first line, by which `Stack` finds that function.
        """
        shared = [(ast.Nonlocal, Names(names) - self._globals), (ast.Global, self._globals)]
        block: Any = ast.parse("def block(): pass").body[0]
        block.name, block.args.args = BLOCK, [*map(ast.arg, parameters)]
        block.body = [*(kind(sorted(each)) for kind, each in shared if each), *body]
        return ast.copy_location(block, (*self._function.decorator_list, self._function)[0])  # type: ignore[no-any-return]


def _escapes(node: ast.AST, in_loop: bool = False) -> bool:
    """Returns whether control may leave a statement by a `return`, a `break` or a `continue`."""
    if isinstance(node, (ast.Return, *SCOPES, ast.Break, ast.Continue)):
        return isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop)
    body = node.body if isinstance(node, ast.For | ast.While) else []
    return any(_escapes(child, in_loop or child in body) for child in ast.iter_child_nodes(node))


def _may_branch(node: ast.AST) -> bool:
    """Returns whether this is a simple statement that may hide a branch on run-time values.

    Examples are `and`, a conditional expression, a chained comparison, `max` and a subscript.
    """
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return):
        return False
    chains = (x for x in own_nodes(node) if isinstance(x, ast.Compare) and x.ops[1:])
    choices = (x for x in own_nodes(node) if isinstance(x, ast.IfExp | ast.BoolOp | ast.Not))
    # Whether an index is negative, or a slice empty, may change from one iteration to the next.
    is_indexed = not isinstance(node, ast.Return) and any(isinstance(x, ast.Subscript) for x in own_nodes(node))
    return is_indexed or any(chains) or any(choices) or not read(node).isdisjoint(["min", "max", "bool"])


def _as_items(iterable: ast.expr) -> ast.expr:
    """Routes a call of `range`, `reversed`, `enumerate` or `zip` through `Flow.items`, which accepts traced bounds."""
    match iterable:
        case ast.Call(ast.Name(name) as function, arguments, []) if name in _ITERABLES:
            return ast.copy_location(_flow("items", function, *map(_as_items, arguments)), iterable)
    return iterable


def _placed(nodes: list[ast.stmt], origin: ast.stmt) -> list[ast.stmt]:
    """Gives each new statement the source position at which `origin` starts."""
    for node in nodes:
        if not hasattr(node, "lineno"):
            node.lineno = node.end_lineno = origin.lineno
            node.col_offset = node.end_col_offset = origin.col_offset
    return nodes


def _flow(method: str, *arguments: ast.expr) -> ast.expr:
    """Builds the call `__flow__.method(*arguments)`."""
    return ast.Call(ast.Attribute(_load(FLOW), method, ast.Load()), [*arguments], [])


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())
