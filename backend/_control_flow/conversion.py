"""Compiles rewritten functions, and puts them in the originals' place while a trace runs."""

from __future__ import annotations
import __future__

import ast
import collections
import contextlib
import gc
import itertools
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from latebind._control_flow.runtime import entry_points
from latebind._control_flow.source import definitions, outlining, rejoining, rewriting, syntax
from latebind._tracer.interruptions import CONVERTED, NeedsConversion
from latebind.lowering.errors import CaptureError, Location

Code = types.CodeType
# Several functions may share one code object, and a trace may meet one that the last did not reach.
_MOST_REQUESTS = 8
# Each may double the program.
_MOST_DEFERRED = 4


def _nested_codes(code: Code) -> Iterator[Code]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, Code):
            yield from _nested_codes(constant)


def _functions_in(roots: Iterable[Any]) -> list[types.FunctionType]:
    """Those among the roots, and those that they hold as methods or behind decorators."""
    pending, seen = list(roots), {}
    holders = (type, types.FunctionType, types.CellType, staticmethod, classmethod, property)
    while pending:
        if issubclass(type(item := pending.pop()), holders) and id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, type):
                pending += vars(item).values()
            else:
                pending += [*gc.get_referents(item), *(getattr(item, "__closure__", None) or ())]
    return [item for item in seen.values() if isinstance(item, types.FunctionType)]


class Conversions:
    """The functions that one export has had to convert so far."""

    def __init__(self) -> None:
        self.keeps_apart = False
        # The functions that may have converted code, or make a nested function that has.
        self._functions: set[types.FunctionType] = set()
        self._definitions: dict[tuple[str, Code], ast.AST] = {}
        self._requests = collections.Counter[tuple[str, Code]]()
        self._converted: dict[tuple[str, Code], Code] = {}
        self._deferred: set[tuple[str, int]] = set()  # the statements whose paths rejoin late
        # What `installed` made of a code object, back to the original.
        self._originals: dict[int, tuple[Code, Code]] = {}

    def __len__(self) -> int:
        return len(self._converted)

    def add(self, requests: Sequence[NeedsConversion], reached: Iterable[Any]) -> None:
        """For a trace that has ended. `reached` has the objects that its functions could get at."""
        by_code = {self._originals.get(id(each.code), (each.code,))[0]: each for each in requests}
        files = {code.co_filename for code in (*by_code, *(code for _, code in self._converted))}
        namespaces = {id(each.globals): each.globals for each in requests}
        roots = [
            *reached,
            *(value for namespace in namespaces.values() for value in namespace.values()),
            # A frame that has ended refers to its function, which only C++ may hold otherwise.
            *gc.get_referents(*{frame for each in requests for frame in each.frames}),
        ]
        self._functions |= {each for each in _functions_in(roots) if each.__code__.co_filename in files}
        for code, request in by_code.items():
            self._add(code, request)

    def _add(self, code: Code, request: NeedsConversion) -> None:
        definition = definitions.find_definition(code, request.globals)
        self._requests[code.co_filename, code] += 1
        if definition is None or self._requests[code.co_filename, code] > _MOST_REQUESTS:
            raise CaptureError(
                f"cannot export `{code.co_name}`: it decides on data, and its source is not available.",
                request.location,
                "Define it in a file, or use torch.cond and torch.while_loop.",
            )
        self._definitions[code.co_filename, code] = definition
        self._convert(code)

    def keep_apart(self) -> None:
        """From now on, a statement can be traced for each kind of value. Few programs need that."""
        self.keeps_apart = True
        for _, code in self._definitions:
            self._convert(code)

    def rejoin_later(self, statement: Location) -> bool:
        """From now on, its paths rejoin at the end of its block. False if that cannot help."""
        place = statement.file, statement.line
        codes = [
            code
            for (file, code), definition in self._definitions.items()
            if file == statement.file
            and any(
                rejoining.can_defer(each, statement.line) for each in definitions.functions_in(definition)
            )
        ]
        if not codes or place in self._deferred or len(self._deferred) == _MOST_DEFERRED:
            return False
        self._deferred.add(place)
        for code in codes:
            self._convert(code)
        return True

    def _convert(self, code: Code) -> None:
        definition = syntax.copy_of(self._definitions[code.co_filename, code])
        deferred = {line for file, line in self._deferred if file == code.co_filename}
        outer_names = frozenset(code.co_freevars) - {"__class__"}
        rewritten = rewriting.rewrite(definition, self.keeps_apart, outer_names, deferred)
        self._converted[code.co_filename, code] = _finish(_compile(rewritten, code), code.co_name)

    def _replacement(self, code: Code) -> Code:
        if converted := self._converted.get((code.co_filename, code)):
            return converted
        # A nested function is made anew from a constant of the one around it.
        constants = tuple(self._replacement(x) if isinstance(x, Code) else x for x in code.co_consts)
        if all(new is old for new, old in zip(constants, code.co_consts, strict=True)):
            return code
        changed = code.replace(co_consts=constants)
        self._originals[id(changed)] = code, changed
        return changed

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Every reference to a function sees its converted code, which other threads can run as well."""
        originals = [(function, function.__code__) for function in self._functions]
        try:
            for function, code in originals:
                function.__code__ = self._replacement(code)
            yield
        finally:
            for function, code in originals:
                function.__code__ = code


def _compile(definition: Any, original: Code) -> Code:
    """Compiles inside scopes that give it the original's free variables and private names."""
    scopes = original.co_qualname.split(".")
    classes = [name for name, inner in itertools.pairwise(scopes) if "<" not in name and inner != "<locals>"]
    owner = classes[-1] if classes else "_"
    free = [name for name in original.co_freevars if name != "__class__"]
    definition.args.defaults, definition.args.kw_defaults = [], [None] * len(definition.args.kwonlyargs)
    if isinstance(definition, ast.Lambda):
        definition = ast.copy_location(ast.Expr(definition), definition)
    else:
        definition.decorator_list = []
    declaration = "pass" if owner in free else f"global {owner}"
    text = f"def outer({', '.join(free)}):\n {declaration}\n class {owner}:\n  DEFINITION"
    module = ast.fix_missing_locations(
        ast.Module(syntax.statements(text, definition, DEFINITION=[definition]), [])
    )
    with warnings.catch_warnings(action="ignore"):
        flags = __future__.annotations.compiler_flag
        compiled = compile(module, original.co_filename, "exec", flags=flags, dont_inherit=True)
    _, _, _, code, *_ = _nested_codes(compiled)
    return code


def with_loops_outlined(code: Code, namespace: dict[str, Any], line: int) -> Code | None:
    """For a function whose graph breaks at this line. None unless that is in a loop. See `outlining.py`."""
    definition: Any = definitions.find_definition(code, namespace)
    if not outlining.can_outline(definition, line):
        return None
    copy: Any = syntax.copy_of(definition)
    outlining.outline(copy, line)
    outlined = _compile(copy, code)
    constants = [
        x.replace(co_name=code.co_name) if isinstance(x, Code) and is_outlined(x) else x
        for x in outlined.co_consts
    ]
    return outlined.replace(co_consts=tuple(constants)) if outlined.co_freevars == code.co_freevars else None


def is_outlined(code: Code) -> bool:
    return code.co_qualname.rpartition(".")[2].startswith(rewriting.BLOCK_PREFIX)


def _finish(code: Code, name: str) -> Code:
    """Links the runtime in, and names each block after its function, as errors show it."""
    if not code.co_name.startswith((rewriting.BLOCK_PREFIX, "<")):
        name = code.co_name
    constants = [
        _finish(x, name) if isinstance(x, Code) else entry_points if x == rewriting.RUNTIME else x
        for x in code.co_consts
    ]
    return code.replace(co_consts=tuple(constants), co_name=name, co_qualname=f"{name}{CONVERTED}")
