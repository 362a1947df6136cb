"""Compares random programs with eager, in the interpreter and as native code.

PYTHONPATH=tests python -m fuzz.compare FIRST_SEED COUNT
"""

import sys
import traceback
import warnings

import torch
from fuzz.random_programs import program_from, random_calls, random_source

from latebind._options import Options
from latebind._pipeline import compile_aten_graph
from latebind._registration import compile_afresh
from latebind.lowering.interpreter import interpret
from support import assert_agrees


def check_program(seed, large=True):
    function, graphs = program_from(random_source(seed)), []
    interpreting = False

    def compiler(*args, **kwargs):
        graph = compile_aten_graph(*args, **kwargs)
        graphs.append(graph)

        def run(arguments):
            return interpret(graph.program, arguments) if interpreting else graph(arguments)

        run._boxed_call = True
        return run

    compiled = compile_afresh(function, Options(fallback="error"), compiler)
    assert_agrees(compiled, function, random_calls(seed, large), rtol=2e-4, atol=2e-4)
    assert graphs
    interpreting = True
    assert_agrees(compiled, function, random_calls(seed), rtol=2e-4, atol=2e-4)


def main(first, count):
    warnings.simplefilter("ignore")
    failed = 0
    for seed in range(first, first + count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # It stays if the process dies.
        try:
            check_program(seed)
        except Exception as error:
            failed += 1
            cause = getattr(error, "inner_exception", error)
            print(f"seed {seed}", random_source(seed), *traceback.format_exception(cause)[-3:], sep="\n")
        torch._dynamo.reset()
    print(f"{count - failed} passed, {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
