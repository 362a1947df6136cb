"""Every hook into PyTorch is needed by some test, so deleting one fails that test."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from latebind import _torch_private

TESTS = Path(__file__).parents[1]
# By the file that installs a hook: a test of what users would lose without it.
NEEDED_BY = {
    "abbreviations": "capture/test_detection.py::test_sizes_from_float_arithmetic_keep_short_formulas",
    "branch_merge": "capture/test_control_flow.py::test_branches_differ_in_size_and_layout",
    "branch_results": "capture/test_control_flow.py::test_a_branch_returns_its_operand_under_autograd",
    "branch_scope": "capture/test_control_flow.py::test_a_branch_that_is_not_taken_checks_nothing",
    "breaks_at_guards": (
        "capture/test_control_flow.py::test_a_list_of_late_length_breaks_the_graph_or_is_refused"
    ),
    "breaks_in_loops": "capture/test_control_flow.py::test_the_code_before_a_loop_with_a_break_is_compiled",
    "cached_row_lengths": "capture/test_jagged.py::test_padding_by_cached_lengths_has_a_gradient",
    "checked_factorisations": "families/test_linalg.py::test_a_singular_matrix_raises_eagers_error",
    "contiguity": "capture/test_late_sizes.py::test_factories_and_layout_questions",
    "fake_dispatch": "capture/test_late_sizes.py::test_a_lookup_in_a_constant_is_not_a_constant",
    "frames": "capture/test_registration.py::test_late_sizes_stay_in_the_graph_without_flags",
    "function_replacement": "capture/test_jagged.py::test_built_from_a_list_of_selections",
    "jagged_tangents": "capture/test_jagged.py::test_a_returned_tensor_with_holes_has_a_gradient",
    "layout_guards": (
        "capture/test_detection.py::test_filling_the_padded_batch_exactly_does_not_compile_again"
    ),
    "module_floats": "capture/test_registration.py::test_a_modules_float_is_constant_until_it_changes",
    "node_evaluation": "capture/test_late_sizes.py::test_a_count_broadcasts_with_an_input_size",
    "packed_sequences": "capture/test_recurrent.py::test_bad_lengths_raise",
    "python_numbers": "operators/test_python_numbers.py::test_compiled[cancelling]",
    "tensorified_floats": "operators/test_edges.py::test_batch_norm_updates_its_statistics_at_any_size",
    "late_guards": "capture/test_control_flow.py::test_a_branch_that_is_not_taken_checks_nothing",
    "ragged_size_guards": "capture/test_jagged.py::test_rows_selected_by_a_mask",
    "random_draws": "operators/test_random_numbers.py::test_each_draw_happens_once_whether_it_is_used_or_not",
    "row_length_attributes": "capture/test_jagged.py::test_in_place_update_of_an_input",
    "row_lengths": "capture/test_jagged.py::test_in_place_update_of_an_input",
    "scalar_inputs": "whole_frame/test_state.py::test_the_value_of_an_input_of_no_dimensions_is_not_guarded",
    "takeover": "whole_frame/test_gradients.py::test_gradients_are_eagers[either_side]",
    "size_listener": "capture/test_detection.py::test_sizes_from_float_arithmetic_keep_short_formulas",
}
# Without these our own tracer takes the frame over, which gives the same result but compiles more slowly.
SPARE_A_TAKEOVER = ("branch_results", "function_replacement")


def test_every_hook_names_a_test():
    files = Path(_torch_private.__file__).parent.rglob("*.py")
    hooks = {path.stem for path in files if re.search(r"^def install\(", path.read_text(), re.MULTILINE)}
    # The first is no part of tracing, and the second is installed by `python_numbers`.
    assert hooks - {"lazy_namespace", "number_formulas"} == set(NEEDED_BY)


@pytest.mark.slow
def test_each_of_those_tests_fails_without_its_hook():
    runs = {("none", NEEDED_BY["branch_results"]): pytest.ExitCode.OK}
    for hook, test in NEEDED_BY.items():
        if hook in SPARE_A_TAKEOVER:
            runs["takeover", test] = pytest.ExitCode.OK
        runs[f"{hook},takeover" if hook in SPARE_A_TAKEOVER else hook, test] = pytest.ExitCode.TESTS_FAILED
    arguments = [word for hooks, test in runs for word in (hooks, str(TESTS / test))]
    command = [sys.executable, "-m", "capture.without_hook", *arguments]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(TESTS)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    statuses = json.loads(result.stdout.splitlines()[-1])
    assert dict(zip(runs, statuses, strict=True)) == runs, result.stdout + result.stderr
