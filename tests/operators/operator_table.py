"""Writes docs/operator-table.md from the rule registry."""

import collections
import functools
import inspect
import types
from pathlib import Path

import torch

from latebind import _pipeline, _triton
from latebind._capture.decompositions import decomposition_table
from latebind.lowering.frontend.registry import COMPLEX_RULES, RULES
from latebind.lowering.library import ROUTINES

PAGE = Path(__file__).parents[2] / "docs" / "operator-table.md"

_RULES_AND_HELPERS = ("latebind.lowering.rules", "latebind.lowering.frontend.tensor_operations")
_FROM_LAYOUT = "Answered from the layout that eager would have, in `lowering/frontend/aliasing.py`."
# Core operators that have neither a rule nor a decomposition.
CORE_WITHOUT_A_RULE = {
    "as_strided": "Native: a view of its base's memory, built in `lowering/frontend/aliasing.py`.",
    "atan2.out": "Never in a graph: functionalisation rewrites it as `atan2`.",
    "resize_": "It changes a tensor's shape in place, which Dynamo does not trace: the graph breaks there.",
    "sym_is_contiguous": "Never in a graph: tracing answers it.",
    "sym_storage_offset": _FROM_LAYOUT,
    "sym_stride.int": _FROM_LAYOUT,
}

_INTRODUCTION = """\
# Operator table

Generated from the rule registry by `PYTHONPATH=tests python -m operators.operator_table`.
[Operators](operators.md) explains native, library and fallback. An operator that is not on this page is a
fallback, unless PyTorch composes it of others before tracing, as it does `linear` and `einsum`.
Packages and mobile files refuse a fallback.

## Rules

"Library" means that the rule can call a routine; it may also build loops. A rule may leave a rare argument
to ATen, and `latebind.explain` then says why. A star marks an operator that also takes complex tensors.
"""


def core_operators():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    every = (getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts)
    return [op for op in every if torch.Tag.core in op.tags]


def core_way(op):
    """How a core operator is lowered, or None if nothing says."""
    if op.name() in RULES or op.name() in COMPLEX_RULES:
        return "have a rule"
    if op.name().removeprefix("aten::") in CORE_WITHOUT_A_RULE:
        return "stated"
    if op._can_decompose() or op in decomposition_table(_pipeline.native_operators()):
        return "are decomposed"
    return None


def _reach(start):
    """The code and the strings that a function of `lowering` refers to, directly or not."""
    codes, strings, seen, pending = [], set(), set(), [(start, {})]
    while pending:
        item, scope = pending.pop()
        if isinstance(item, str):
            strings.add(item)
        elif id(item) not in seen:
            seen.add(id(item))
            codes += [item] if isinstance(item, types.CodeType) else []
            pending += _referred_to(item, scope)
    return codes, strings


def _referred_to(item, scope):
    if isinstance(item, types.CodeType):
        named = [scope[name] for name in item.co_names if name in scope]
        modules = [x for x in named if isinstance(x, types.ModuleType)]
        named += [vars(module)[name] for module in modules for name in item.co_names if name in vars(module)]
        return [(x, scope) for x in (*item.co_consts, *named)]
    if isinstance(item, functools.partial):
        return [(x, scope) for x in (item.func, *item.args)]
    if isinstance(item, staticmethod | types.MethodType):
        return [(item.__func__, scope)]
    if not str(getattr(item, "__module__", "")).startswith(_RULES_AND_HELPERS):
        return []
    if inspect.isclass(item):
        return [(x, scope) for x in vars(item).values()]
    if not inspect.isfunction(item):
        return []
    return [(x, item.__globals__) for x in (item.__code__, *inspect.getclosurevars(item).nonlocals.values())]


def ways(rule):
    """How a rule's operator runs on the CPU, and in Triton."""
    codes, strings = _reach(rule.lower)
    routines = strings & set(ROUTINES)
    on_cpu, missing = "library" if routines else "native", routines & set(_triton._MISSING_ROUTINES)
    if not all(ROUTINES[name].header for name in routines):
        return "fallback", "library"
    if missing and any({"missing_routines", "Unsupported"} <= set(code.co_names) for code in codes):
        return on_cpu, "fallback"
    return on_cpu, "library" if routines - missing else "native"


def _packet(name):
    return name.removeprefix("aten::").partition(".")[0]


def _family(rule):
    module = rule.lower.__module__.rpartition(".")[2]
    return {"tensor_operations": "views", "special": "pointwise"}.get(module, module).replace("_", " ")


def _listed(names):
    return ", ".join(sorted(names, key=lambda name: name.split("`")[1]))


def _rule_rows():
    starred = {_packet(name) for name in COMPLEX_RULES}
    groups = collections.defaultdict(set)
    for name, rule in {**COMPLEX_RULES, **RULES}.items():
        groups[_family(rule), *ways(rule)].add(f"`{_packet(name)}`" + "\\*" * (_packet(name) in starred))
    for (family, on_cpu, in_triton), names in sorted(groups.items()):
        yield f"| {family} | {on_cpu} | {in_triton} | {on_cpu} | {_listed(names)} |"


def page():
    ruled = {_packet(name) for name in RULES}
    decomposed = {_packet(op.name()) for op in decomposition_table(_pipeline.native_operators())} - ruled
    core = collections.Counter(map(core_way, core_operators()))
    lines = [
        _INTRODUCTION,
        "| Family | CPU | Triton | Package, mobile | Operators |",
        "|---|---|---|---|---|",
        *_rule_rows(),
        "\n## Decompositions\n",
        "PyTorch's decompositions replace these by other operators, on every target.\n",
        _listed(f"`{name}`" for name in decomposed if not name.endswith("_") or name.endswith("__")),
        "\n## Core ATen\n",
        f"Of the {core.total()} overloads that torch {torch.__version__.rpartition('.')[0]} tags as core, "
        f"{core['have a rule']} have a rule and {core['are decomposed']} are decomposed. The others:\n",
        "| Operator | How it runs |",
        "|---|---|",
        *(f"| `{name}` | {reason} |" for name, reason in CORE_WITHOUT_A_RULE.items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
