"""Lays out a program's C++ file. A long one has parts, which the toolchain can compile side by side."""

from __future__ import annotations

from collections.abc import Sequence

from latebind.codegen.cpp.kernels import KernelFunction

# About a second of compiling. Each part costs a fifth of that more, for reading the headers.
_LINES_PER_PART = 100
# Optimising a longer host function takes seconds, and saves nanoseconds beside its kernels.
_LONG_HOST = 250
# Each loop and tensor gets its names whether or not anything reads them.
_MAY_GO_UNUSED = ("parameter", "variable", "but-set-variable")


def source_file(
    headers: Sequence[str],
    kernels: Sequence[KernelFunction],
    weight_caches: int,
    host_lines: Sequence[str],
    arity: tuple[int, int],
) -> tuple[str, int]:
    """The text, and how many parts it has. `arity` is the number of inputs and of outputs."""
    caches = f" WeightCache weights[{weight_caches}]; " if weight_caches else ""
    host = [f"struct Instance {{{caches}}};", ""]
    if len(host_lines) > _LONG_HOST:
        host.append("LB_QUICK_TO_COMPILE")
    host += [
        "void run(Instance& instance, lb_host* host, const lb_value* inputs, lb_value* outputs) {",
        *(f"  {line}" for line in host_lines),
        "}",
    ]
    entry = [
        'extern "C" __attribute__((visibility("default"))) const lb_program latebind_program =',
        f"    lb::program<lb::Instance, lb::run>({arity[0]}, {arity[1]});",
    ]
    preamble = [f'#include "{header}"' for header in headers]
    preamble += ["", *(f'#pragma GCC diagnostic ignored "-Wunused-{kind}"' for kind in _MAY_GO_UNUSED)]
    parts = _in_parts(kernels)
    if len(parts) == 1:
        lines = preamble + _in_namespace(["namespace {"], [*parts[0], *host, ""]) + entry
        return "\n".join(lines) + "\n", 1
    body = [*(f"{kernel.signature};" for kernel in kernels), ""]
    for number, part in enumerate(parts, 1):
        body += _only_in(number, part[:-1])
    opening = ["#if LB_PARTS > 1", "inline namespace shared_by_parts {", "#else", "namespace {", "#endif"]
    lines = [*preamble, *_in_namespace(opening, body + _only_in(0, host))]
    return "\n".join(lines + _only_in(0, entry)), len(parts) + 1


def _in_parts(kernels: Sequence[KernelFunction]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for kernel in kernels:
        if len(parts[-1]) >= _LINES_PER_PART:
            parts.append([])
        parts[-1] += [*kernel.definition(), ""]
    return parts


def _only_in(part: int, lines: Sequence[str]) -> list[str]:
    return [f"#if LB_BUILDS({part})", *lines, "#endif", ""]


def _in_namespace(opening: Sequence[str], lines: Sequence[str]) -> list[str]:
    return ["", "namespace lb {", *opening, "", *lines, "}  // namespace", "}  // namespace lb", ""]
