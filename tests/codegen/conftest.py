import re

import pytest
import torch

from latebind import _pipeline, _triton
from latebind._options import Options
from latebind._registration import compile_afresh
from latebind.codegen import cpp, triton
from latebind.lowering.tensor_ir.interpreter import interpret


@pytest.fixture
def plan():
    """From a function and its arguments to the program that is planned for a target. Nothing is built."""

    def planned(target, function, *args):
        programs = []

        def compiler(graph, options, constant_inputs=()):
            if target == "cpu":
                programs.append(_pipeline.plan(graph, constant_inputs))
            else:
                gpu = _triton.target_for(torch.device("cpu"))
                programs.append(_pipeline.plan(graph, constant_inputs, gpu))
            return lambda arguments: interpret(programs[0], arguments)

        compile_afresh(function, Options(), compiler)(*args)
        [program] = programs
        return program

    return planned


@pytest.fixture
def loop_ir(plan):
    """The text of each kernel by its name, and of the host program as "host"."""

    def texts(target, function, *args):
        program = plan(target, function, *args)
        code = (
            cpp.print_program(program)
            if target == "cpu"
            else triton.print_program(program, torch.device("cpu"))
        )
        parts = code.loop_ir.rstrip().split("\n\n")
        return {re.match(r"(?:kernel )?(\w+)", part)[1]: part + "\n" for part in parts}

    return texts
