"""Rewrites a function so that each decision in it is a call of the runtime.

Blocks become nested functions that share the variables. `return`, `break` and `continue` set flags in a
`Frame`, and the statements that they may skip are a block that tests those. On ordinary values the
rewritten function does what the original does.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from latebind._control_flow.source import rejoining, syntax
from latebind._control_flow.source.definitions import parameters
from latebind._control_flow.source.naming import name_results

# Compiled as a constant, and then swapped for the runtime module, so that no global is needed.
RUNTIME = "\0latebind runtime"
BLOCK_PREFIX = "latebind_block_"
_FRAME = "latebind_frame_"
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.In: "contains",
    ast.NotIn: "lacks",
    ast.Is: "is_",
    ast.IsNot: "is_not",
}
# After this many nested decisions in one block, the next follows them, so that the nesting stays shallow.
_DEEPEST = 24


def rewrite(node: Any, keeps_apart: bool, outer_names: frozenset[str], deferred: Collection[int]) -> Any:
    """Changes a `def` or a `lambda` in place. With `keeps_apart`, its variables may hold an `Either`.

    The branches and loops that start on the `deferred` lines rejoin at the end of their block.
    """
    if not isinstance(node, ast.Lambda):
        _cut_chains(node)
        if keeps_apart:
            name_results(node)
        if any(rejoining.can_defer(node, line) for line in deferred):
            runtime = ast.copy_location(ast.Constant(RUNTIME), node)
            rejoining.defer(node, deferred, _variables_of(node), runtime)
    return _Function(node, keeps_apart, outer_names, deferred).rewrite()


def _variables_of(node: Any) -> set[str]:
    body = [node.body] if isinstance(node, ast.Lambda) else node.body
    declared = syntax.declared(body, ast.Global) | syntax.declared(body, ast.Nonlocal)
    return (syntax.bound_names(body) | {*parameters(node)}) - declared


def _cut_chains(function: ast.AST) -> None:
    """Turns a long `elif` chain into several in a row, each run only if the one before reached its end."""
    numbers, pending = itertools.count(), [function]
    while pending:
        owner = pending.pop()
        for name, body in ast.iter_fields(owner):
            if isinstance(body, list) and body and isinstance(body[0], ast.stmt):
                setattr(owner, name, [part for node in body for part in _cut_chain(node, numbers)])
        pending += [x for x in ast.iter_child_nodes(owner) if not isinstance(x, ast.expr)]


def _cut_chain(node: Any, numbers: Iterator[int]) -> list[Any]:
    chain = [node]
    while isinstance(chain[-1], ast.If) and [type(x) for x in chain[-1].orelse] == [ast.If]:
        chain += chain[-1].orelse
    result = [node]
    for n in range(_DEEPEST + 1, len(chain), _DEEPEST + 1):
        flag = f"latebind_goes_on_{next(numbers)}"
        chain[n - 1].orelse = syntax.statements(f"{flag} = True", chain[n])
        result[:0] = syntax.statements(f"{flag} = False", node)
        result += syntax.statements(f"if {flag}: REST", chain[n], REST=[chain[n]])
    return result


def _is_text(node: ast.AST) -> bool:
    """Whether it builds a string from a literal one."""
    if isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        operands = [node.func.value]
    else:
        return isinstance(node, ast.JoinedStr)
    return any(_is_text(x) or (isinstance(x, ast.Constant) and isinstance(x.value, str)) for x in operands)


class _Function(ast.NodeTransformer):
    def __init__(
        self, node: Any, keeps_apart: bool, outer_names: frozenset[str], deferred: Collection[int]
    ) -> None:
        self.node, self.is_lambda, self.keeps_apart = node, isinstance(node, ast.Lambda), keeps_apart
        body = [node.body] if self.is_lambda else node.body
        self.globals, self.nonlocals = (syntax.declared(body, kind) for kind in (ast.Global, ast.Nonlocal))
        self.variables, self.deferred = _variables_of(node), deferred
        self.readable = frozenset(self.variables | outer_names)
        # A generator keeps its own exits, as a flag cannot stop it between two yields.
        self.keeps_exits = syntax.suspends(*body)
        self.numbers = itertools.count()
        self.used = self.readable & {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}

    def rewrite(self) -> Any:
        node = self.node
        if self.is_lambda:
            node.body = self.visit(node.body)
            return node
        shared = self.nonlocals | (self.used - self.variables)
        has_finally = any(getattr(each, "finalbody", None) for each in syntax.own_nodes(node.body))
        has_last_if = syntax.contains(node.body, rejoining.LastIf)
        body = self.block([*node.body, *self.statements("return", node.body[-1])])
        if has_last_if:
            body = self.with_blocks("FRAME.noting_older_objects({})", node, [body])
        lines = [self.declarations(self.nonlocals)]
        if self.variables:  # They must be this function's, though only its blocks may assign to them.
            lines.append(f"if False: {' = '.join(sorted(self.variables))} = None")
        own, others = (", ".join(sorted(names)) for names in (self.variables, shared))
        lines += [f"{_FRAME} = RUNTIME.Frame(lambda: [{own}], lambda: [{others}], {has_finally})", "BODY"]
        if not self.keeps_exits:
            lines.append("return FRAME.finish()")
        node.body = self.statements("\n".join(lines), node, BODY=body)
        return node

    def statements(self, text: str, at: ast.AST, **holes: Any) -> list[Any]:
        frame = (
            f"RUNTIME.Frame(shared=lambda: [{', '.join(sorted(self.used))}])" if self.is_lambda else _FRAME
        )
        runtime = ast.copy_location(ast.Constant(RUNTIME), at)
        return syntax.statements(text.replace("FRAME", frame), at, RUNTIME=runtime, **holes)

    def expression(self, text: str, at: ast.AST, **holes: Any) -> Any:
        return self.statements(text, at, **holes)[0].value

    def declarations(self, nonlocals: set[str]) -> str:
        listed = (("global", self.globals), ("nonlocal", nonlocals))
        return "; ".join(f"{kind} {', '.join(sorted(names))}" for kind, names in listed if names) or "pass"

    # Statements

    def block(self, body: Sequence[Any]) -> list[Any]:
        result: list[Any] = []
        exits = [] if self.keeps_exits else [n for n, node in enumerate(body) if syntax.may_exit(node)]
        if len(exits) > _DEEPEST:
            first, *others = itertools.pairwise([0, *exits[_DEEPEST::_DEEPEST], len(body)])
            result += self.block(body[slice(*first)])
            return result + [
                x for start, end in others for x in self.unless_leaving(body[start:end], body[start])
            ]
        for position, node in enumerate(body):
            rest = list(body[position + 1 :])
            if self.keeps_exits or not rest or not syntax.may_exit(node):
                result += self.statement(node)
                continue
            if syntax.always_exits([node]):
                return result + self.statement(node)
            if isinstance(node, ast.If) and any(map(syntax.always_exits, (node.body, node.orelse))):
                (node.orelse if syntax.always_exits(node.body) else node.body).extend(rest)
                return result + self.statement(node)
            return result + self.statement(node) + self.unless_leaving(rest, node)
        return result

    def statement(self, node: Any) -> list[Any]:
        may_split = self.keeps_apart and not self.stays_native(node)
        operands = ", ".join(sorted(syntax.names_read_first(node) & self.readable)) if may_split else ""
        visited = self.visit(node)
        body = visited if isinstance(visited, list) else [visited]
        if not operands:
            return body
        return self.with_blocks(f"FRAME.for_each_kind(lambda: [{operands}], {{}})", node, [body])

    def unless_leaving(self, body: Sequence[Any], at: ast.AST) -> list[Any]:
        return self.with_blocks("FRAME.unless_leaving({})", at, [self.block(body)])

    def with_blocks(self, call: str, at: ast.AST, bodies: Sequence[list[Any]], **holes: Any) -> list[Any]:
        """Defines a function for each body, and makes a call in which `{}` lists them."""
        names, result = [f"{BLOCK_PREFIX}{next(self.numbers)}" for _ in bodies], []
        for name, body in zip(names, bodies, strict=True):
            assigned = syntax.bound_names(body) & (self.variables | self.nonlocals)
            text = f"def {name}(latebind_item_=None):\n {self.declarations(assigned)}\n BODY"
            result += self.statements(text, at, BODY=body)
        return result + self.statements(call.format(", ".join(names)), at, **holes)

    def stays_native(self, node: Any) -> bool:
        exits = (ast.Return, ast.Break, ast.Continue)
        return self.keeps_exits and (syntax.suspends(node) or syntax.contains([node], *exits))

    def generic_visit(self, node: Any) -> Any:
        blocks = {}
        for name, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                blocks[name] = value
                setattr(node, name, [])
        super().generic_visit(node)
        may_leave = not self.keeps_exits and any(map(syntax.may_exit, blocks.get("body", ())))
        for name, body in blocks.items():
            is_skippable = name == "orelse" and may_leave
            setattr(node, name, self.unless_leaving(body, node) if is_skippable else self.block(body))
        return node

    def visit_If(self, node: ast.If) -> Any:
        if self.stays_native(node):
            return self.generic_visit(node)
        bodies = [self.block(node.body), self.block(node.orelse)]
        return self.with_blocks("FRAME.branch(TEST, {})", node, bodies, TEST=self.test(node.test))

    def visit_LastIf(self, node: ast.If) -> Any:
        bodies = [self.block(node.body), self.block(node.orelse)]
        return self.with_blocks("FRAME.last_branch(TEST, {})", node, bodies, TEST=self.test(node.test))

    def visit_While(self, node: ast.While) -> Any:
        if self.stays_native(node):
            return self.generic_visit(node)
        names = {each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)}
        can_repeat = syntax.only_compares(node.test) and names <= self.readable
        operands = f", operands=lambda: [{', '.join(sorted(names))}]" if can_repeat else ""
        test = self.statements("return TEST", node, TEST=self.test(node.test))
        bodies = [test, self.block(node.body), *self.loop_else(node)]
        return self.with_blocks(f"FRAME.repeat({{}}{operands})", node, bodies)

    def visit_For(self, node: ast.For) -> Any:
        if self.stays_native(node):
            return self.generic_visit(node)
        bodies = [self.assign_item(node.target, node) + self.block(node.body), *self.loop_else(node)]
        return self.with_blocks("FRAME.iterate(ITEMS, {})", node, bodies, ITEMS=self.visit(node.iter))

    def loop_else(self, node: ast.For | ast.While) -> list[list[Any]]:
        return [self.block(node.orelse)] if node.orelse else []

    def assign_item(self, target: Any, at: ast.AST) -> list[Any]:
        return self.statements("TARGET = latebind_item_", at, TARGET=self.visit(target))

    def visit_Return(self, node: ast.Return) -> Any:
        if self.keeps_exits:
            return self.generic_visit(node)
        value = self.stored(node.value) if node.value else self.expression("None", node)
        return self.statements("FRAME.return_(VALUE)", node, VALUE=value)

    def visit_Break(self, node: ast.Break) -> Any:
        return node if self.keeps_exits else self.statements("FRAME.break_()", node)

    def visit_Continue(self, node: ast.Continue) -> Any:
        return node if self.keeps_exits else self.statements("FRAME.continue_()", node)

    def visit_Assert(self, node: ast.Assert) -> Any:
        message = node.msg or ast.copy_location(ast.Constant(ast.unparse(node.test)), node)
        text = "if not TEST: raise AssertionError(MESSAGE)"
        return self.visit(self.statements(text, node, TEST=node.test, MESSAGE=message)[0])

    def visit_Raise(self, node: ast.Raise) -> Any:
        arguments = node.exc.args if isinstance(node.exc, ast.Call) else []
        texts = {n: ast.unparse(x) for n, x in enumerate(arguments) if _is_text(x) and self.can_defer(x)}
        for part in ast.walk(node):
            if isinstance(part, ast.FormattedValue):
                name = ast.copy_location(ast.Constant(ast.unparse(part.value)), part)
                part.value = self.expression("RUNTIME.shown(VALUE, NAME)", node, VALUE=part.value, NAME=name)
        self.generic_visit(node)
        for n, source in texts.items():
            parts = {"TEXT": arguments[n], "SOURCE": ast.copy_location(ast.Constant(source), node)}
            arguments[n] = self.expression("RUNTIME.message(lambda: TEXT, SOURCE)", node, **parts)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        if not all(getattr(target, "id", None) in self.readable for target in node.targets):
            return self.generic_visit(node)
        node.value = self.stored(node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return self.statements("pass", node)
        return self.visit(self.statements("TARGET = VALUE", node, TARGET=node.target, VALUE=node.value)[0])

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        name = getattr(node.target, "id", None)
        read = (
            self.statements(f"{name} = RUNTIME.operand({name}, {name!r})", node)
            if name in self.readable
            else []
        )
        return [*read, self.generic_visit(node)]

    def visit_Global(self, node: ast.AST) -> Any:
        return self.statements("pass", node)

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: Any) -> Any:
        return rewrite(node, self.keeps_apart, self.readable, self.deferred)

    visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.AST) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    # Expressions

    def stored(self, node: Any) -> Any:
        """An expression whose value is only kept, so that its kind may still depend on the path."""
        if isinstance(node, ast.IfExp | ast.BoolOp | ast.Call):
            return getattr(self, f"visit_{type(node).__name__}")(node, is_stored=True)
        return self.visit(node)

    def chosen(self, choice: Any, is_stored: bool) -> Any:
        return (
            choice if is_stored else self.expression("RUNTIME.read(X, 'this expression')", choice, X=choice)
        )

    def visit_Name(self, node: ast.Name, reader: str = "read") -> Any:
        if not (isinstance(node.ctx, ast.Load) and node.id in self.readable):
            return node
        return self.expression(f"RUNTIME.{reader}(NAME, {node.id!r})", node, NAME=node)

    def operand(self, node: Any) -> Any:
        """Where None would raise, so that a variable which may be None is only checked."""
        return self.visit_Name(node, "operand") if isinstance(node, ast.Name) else self.visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        is_repetition = isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List)
        node.left, node.right = self.operand(node.left), self.operand(node.right)
        if is_repetition or isinstance(node.op, ast.Mod):
            function = "repeated" if is_repetition else "modulo"
            return self.expression(f"RUNTIME.{function}(A, B)", node, A=node.left, B=node.right)
        return node

    def visit_List(self, node: ast.List | ast.Tuple) -> Any:
        """`[a, *b]` becomes a sum of lists, whose lengths may depend on data."""
        self.generic_visit(node)
        kinds = set(map(type, node.elts))
        if not isinstance(node.ctx, ast.Load) or ast.Starred not in kinds or ast.Slice in kinds:
            return node
        total = self.expression("[]", node)
        for item in node.elts:
            text = "A + RUNTIME.list_(FRAME, B)" if isinstance(item, ast.Starred) else "A + [B]"
            total = self.expression(
                text, node, A=total, B=item.value if isinstance(item, ast.Starred) else item
            )
        return (
            total
            if isinstance(node, ast.List)
            else self.expression("RUNTIME.tuple_(FRAME, A)", node, A=total)
        )

    visit_Tuple = visit_List

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        node.value = self.operand(node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        node.value, node.slice = self.operand(node.value), self.visit(node.slice)
        if isinstance(node.slice, ast.Tuple):
            node.slice.elts = list(map(self.index, node.slice.elts))
        node.slice = self.index(node.slice)
        if isinstance(node.ctx, ast.Load):
            node.value = self.expression("RUNTIME.subscripted(FRAME, VALUE)", node, VALUE=node.value)
        return node

    def index(self, node: Any) -> Any:
        may_be_list = not isinstance(node, ast.Constant | ast.Slice | ast.Starred | ast.Tuple)
        return self.expression("RUNTIME.as_index(INDEX)", node, INDEX=node) if may_be_list else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                conversion = None if part.conversion == -1 else chr(part.conversion)
                spec = self.visit(part.format_spec) if part.format_spec else self.expression("''", node)
                text = f"RUNTIME.formatted(VALUE, {conversion!r}, SPEC)"
                part = self.expression(text, node, VALUE=self.visit(part.value), SPEC=spec)
            parts.append(part)
        return self.expression("RUNTIME.concatenated(PARTS)", node, PARTS=ast.List(parts, ast.Load()))

    def visit_Call(self, node: ast.Call, is_stored: bool = False) -> Any:
        if getattr(node.func, "id", None) == "super" and not node.args and parameters(self.node):
            return self.expression(f"super(__class__, {parameters(self.node)[0]})", node)
        self.generic_visit(node)
        node.func = self.expression("RUNTIME.callee(FRAME, FUNCTION)", node, FUNCTION=node.func)
        if is_stored and self.keeps_apart:
            node.func = self.expression("RUNTIME.accepting(FUNCTION)", node, FUNCTION=node.func)
        return node

    def can_defer(self, *nodes: Any) -> bool:
        return not (syntax.suspends(*nodes) or syntax.contains(nodes, ast.NamedExpr))

    def test(self, node: Any) -> Any:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and self.can_defer(*node.values[1:]):
            return self.boolean(node, [self.test(value) for value in node.values])
        if isinstance(node, ast.Name):
            return self.expression(f"FRAME.variable_truth(NAME, {node.id!r})", node, NAME=node)
        return self.expression("RUNTIME.truth(VALUE)", node, VALUE=self.visit(node))

    def boolean(self, node: ast.BoolOp, values: list[Any]) -> Any:
        method, result = "both" if isinstance(node.op, ast.And) else "either", values[-1]
        for value in reversed(values[:-1]):
            result = self.expression(
                f"FRAME.{method}(FIRST, lambda: SECOND)", node, FIRST=value, SECOND=result
            )
        return result

    def visit_BoolOp(self, node: ast.BoolOp, is_stored: bool = False) -> Any:
        if not self.can_defer(*node.values[1:]):
            return self.generic_visit(node)
        return self.chosen(self.boolean(node, [self.visit(value) for value in node.values]), is_stored)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return self.expression("RUNTIME.negation(TEST)", node, TEST=self.test(node.operand))

    def visit_IfExp(self, node: ast.IfExp, is_stored: bool = False) -> Any:
        if not self.can_defer(node.body, node.orelse):
            return self.generic_visit(node)
        parts = {"TEST": self.test(node.test), "A": self.stored(node.body), "B": self.stored(node.orelse)}
        return self.chosen(
            self.expression("FRAME.choose(TEST, lambda: A, lambda: B)", node, **parts), is_stored
        )

    def visit_Compare(self, node: ast.Compare) -> Any:
        left, right, kind = node.left, node.comparators[0], type(node.ops[0])
        if len(node.ops) > 1:
            return self.chain(node) if self.can_defer(*node.comparators) else self.generic_visit(node)
        if kind in (ast.Is, ast.IsNot) and isinstance(left, ast.Name) and getattr(right, "value", 0) is None:
            text = f"RUNTIME.is_none(NAME, {left.id!r})"
            return self.expression(text if kind is ast.Is else f"RUNTIME.negation({text})", node, NAME=left)
        if kind not in _COMPARISONS:
            return self.generic_visit(node)
        text = f"RUNTIME.{_COMPARISONS[kind]}(A, B)"
        return self.expression(text, node, A=self.visit(left), B=self.visit(right))

    def chain(self, node: ast.Compare) -> Any:
        """`a < b < c`, with each operand evaluated once."""
        name = f"latebind_operand_{next(self.numbers)}"
        first, middle = self.expression(f"({name}a, {name}b)", node).elts
        head = ast.copy_location(ast.Compare(first, node.ops[:1], [middle]), node)
        tail = ast.copy_location(ast.Compare(middle, node.ops[1:], node.comparators[1:]), node)
        text = f"(lambda {name}a, {name}b: FRAME.both(HEAD, lambda: TAIL))(A, B)"
        parts = {"HEAD": head, "TAIL": tail, "A": node.left, "B": node.comparators[0]}
        return self.expression(text, node, **{hole: self.visit(part) for hole, part in parts.items()})

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        clause, *others = node.generators
        if others or clause.is_async or not self.can_defer(node):
            return self.generic_visit(node)
        tests = ast.BoolOp(ast.And(), [*clause.ifs, self.expression("True", node)])
        parts = {
            "ITEMS": self.visit(clause.iter),
            "TARGET": clause.target,
            "TEST": self.test(ast.copy_location(tests, node)),
            "VALUE": self.visit(node.elt),
        }
        method = "collect" if isinstance(node, ast.ListComp) else "generate"
        each = "lambda latebind_item_: [(lambda: TEST, lambda: VALUE) for TARGET in [latebind_item_]][0]"
        return self.expression(f"FRAME.{method}(ITEMS, {each})", node, **parts)

    visit_GeneratorExp = visit_ListComp
