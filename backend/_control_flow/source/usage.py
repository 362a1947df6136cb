"""What a function's code says about the state outside it: the names that it uses, and what for."""

from __future__ import annotations

import ast
import dis
import enum
import functools
import importlib.util
import itertools
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from latebind._control_flow.source import definitions, syntax
from latebind._tracer.interruptions import CONVERTED, is_program_file

# What tracing itself runs on.
_SYSTEM_PACKAGES = ("latebind", "mpmath", "numpy", "sympy", "torch", "typing_extensions")
_LOGGING = re.compile(r"_*(p?print|warn(ing)?|info|debug|error|critical|exception)(_\w+)?|\w+_warn(ing)?")
_LOGGER = re.compile(r"(.*[._])?(log|logger|logging|warnings|stdout|stderr|tqdm)", re.IGNORECASE)


class Function(NamedTuple):
    """What is kept of a frame. The frame itself would keep its variables alive."""

    f_code: types.CodeType
    f_globals: dict[str, Any]

    @property
    def key(self) -> tuple[int, int]:
        return id(self.f_code), id(self.f_globals)


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # an installed package
    SYSTEM = enum.auto()  # Python, PyTorch or latebind


def can_convert(frame: types.FrameType | Function) -> bool:
    code = frame.f_code
    if code.co_qualname.endswith(CONVERTED) or not is_program_file(code.co_filename):
        return False
    return definitions.find_definition(code, frame.f_globals) is not None


def owner_of(namespace: dict[str, Any]) -> Owner:
    return _owner(str(namespace.get("__name__")), str(namespace.get("__file__") or ""))


def owner_of_class(kind: type) -> Owner:
    module = sys.modules.get(name := str(kind.__module__))
    return _owner(name, "") if module is None else owner_of(object.__getattribute__(module, "__dict__"))


@functools.cache
def _owner(module: str, file: str) -> Owner:
    package = module.partition(".")[0]
    if package in _SYSTEM_PACKAGES or (
        not is_program_file(file) if file else package in sys.stdlib_module_names
    ):
        return Owner.SYSTEM
    return Owner.LIBRARY if "site-packages" in file or "dist-packages" in file else Owner.USER


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Of globals and attributes. A string counts, as `getattr` may be given it."""
    return frozenset([*code.co_names, *(x for x in code.co_consts if type(x) is str and len(x) < 100)])


@functools.lru_cache(maxsize=4096)
def _imports(code: types.CodeType) -> list[str]:
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    triples = zip(steps, steps[1:], steps[2:], strict=False)
    return ["." * level.argval + x.argval for level, _, x in triples if x.opname == "IMPORT_NAME"]


def modules_named(function: Function) -> list[Any]:
    """Those that it can reach without a global: by `import`, `import_module` or `sys.modules`."""
    package, names = function.f_globals.get("__package__"), names_in(function.f_code)
    imports = [x for x in _imports(function.f_code) if package or not x.startswith(".")]
    found = [importlib.util.resolve_name(name, package) for name in imports]
    found += [name.partition(".")[0] for name in found]
    if names & {"modules", "import_module", "__import__"}:
        found += [*names, function.f_globals.get("__name__", "")]
    return [sys.modules.get(name) for name in found]


@functools.lru_cache(maxsize=4096)
def compares_identity(code: types.CodeType, of_variables: bool) -> bool:
    """Whether it has `id(a)` or `a is b`, where `b` is no constant or, with `of_variables`, is a variable."""
    if not of_variables and "id" in code.co_names:
        return True
    if dis.opmap["IS_OP"] not in code.co_code[::2]:
        return False
    pairs = itertools.pairwise(dis.get_instructions(code))
    operands = {operand.opname for operand, step in pairs if step.opname == "IS_OP"}
    return bool(operands & {"LOAD_FAST", "LOAD_DEREF"} if of_variables else operands - {"LOAD_CONST"})


# Logging


def is_log_call(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    owner, _, name = ast.unparse(node.func).rpartition(".")
    is_redirected = any(
        x.arg == "file" and not _LOGGER.fullmatch(ast.unparse(x.value)) for x in node.keywords
    )
    return bool(_LOGGING.fullmatch(name) or _LOGGER.fullmatch(owner)) and not is_redirected


def only_logs(function: Function) -> bool:
    """Whether it writes a message, perhaps only once, and does nothing else."""
    if not any(map(_LOGGING.fullmatch, function.f_code.co_names)):
        return False
    definition = definitions.find_definition(function.f_code, function.f_globals)
    return isinstance(definition, ast.FunctionDef) and _only_log(definition.body, may_return=True)


def _only_log(body: Sequence[ast.stmt], may_return: bool = False) -> bool:
    """Whether these statements log, and at most note in one place that they have."""
    noted: set[str] = set()
    for node in _simple_statements(body):
        if isinstance(node, ast.Return):
            if node.value or not may_return:
                return False
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            noted.update(ast.unparse(x.value if isinstance(x, ast.Subscript) else x) for x in node.targets)
        elif isinstance(node, ast.Expr) and not (
            is_log_call(node.value) or isinstance(node.value, ast.Constant)
        ):
            method = getattr(node.value, "func", None)
            if not (isinstance(method, ast.Attribute) and method.attr in ("add", "append")):
                return False
            noted.add(ast.unparse(method.value))
        elif not isinstance(node, ast.Expr | ast.Global | ast.Nonlocal | ast.Pass | ast.Import):
            return False
    return len(noted) <= 1 and any(map(is_log_call, syntax.own_nodes(body)))


def _simple_statements(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield from _simple_statements([*node.body, *node.orelse]) if isinstance(node, ast.If) else [node]


# Caches


def only_caches(function: Function, name: str) -> bool:
    """Whether the function gives the same results, whatever an earlier call left in `name`."""
    definition = definitions.find_definition(function.f_code, function.f_globals)
    if not isinstance(definition, ast.FunctionDef):
        return False
    guards = [x for x in ast.walk(definition) if isinstance(x, ast.If) and _uses(x.test, name)]
    covered = {id(use) for x in guards if _only_log([x]) for use in _uses(x, name)}
    is_warned_once = bool(covered) and all(id(use) in covered for use in _uses(definition, name))
    return (
        is_warned_once or only_logs(function) or (len(guards) == 1 and _memoises(definition, guards[0], name))
    )


def _uses(node: ast.AST, name: str) -> list[ast.AST]:
    return [x for x in ast.walk(node) if name in (getattr(x, "id", None), getattr(x, "attr", None))]


def _memoises(definition: ast.FunctionDef, guard: ast.If, name: str) -> bool:
    """The usual forms of `if key not in table: table[key] = ...` and `if value is None: value = ...`."""
    test, nodes = guard.test, list(ast.walk(definition))
    if not isinstance(test, ast.Compare) or guard.orelse:
        return False
    if isinstance(test.ops[0], ast.In | ast.NotIn):
        key: ast.AST | None = test.left
        entry = f"{ast.unparse(test.comparators[0])}[{ast.unparse(test.left)}]"
    elif ast.unparse(test.comparators[0]) == "None":
        key, entry = None, ast.unparse(test.left)
    else:
        return False
    entries = [x for x in nodes if isinstance(x, ast.expr) and ast.unparse(x) == entry]
    covered = {id(use) for x in (test, *entries) for use in _uses(x, name)}
    stores = [x for x in entries if isinstance(getattr(x, "ctx", None), ast.Store)]
    is_hit_first = isinstance(test.ops[0], ast.In | ast.IsNot)
    on_miss = definition.body[definition.body.index(guard) + 1 :] if guard in definition.body else []
    on_miss = (on_miss if syntax.always_exits(guard.body) else []) if is_hit_first else guard.body
    assigned = [target for x in on_miss if isinstance(x, ast.Assign) for target in x.targets]
    if (
        len(stores) != 1
        or stores[0] not in assigned
        or any(id(x) not in covered for x in _uses(definition, name))
    ):
        return False
    return _inputs(definition, on_miss) <= _inputs(definition, [key] if key else [])


def _inputs(definition: ast.FunctionDef, nodes: Sequence[ast.AST]) -> set[str]:
    """The parameters that these nodes read, directly or through variables."""
    names = {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)}
    for node in reversed([x for x in ast.walk(definition) if isinstance(x, ast.Assign)]):
        if syntax.bound_names(node.targets) & names:
            names |= {x.id for x in ast.walk(node.value) if isinstance(x, ast.Name)}
    return names & set(definitions.parameters(definition)) - {"cls"}
