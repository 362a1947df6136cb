"""What a GPU would be given, from capture on fake CUDA tensors and from Triton's compiler."""

import itertools
import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fake_cuda import Binary, capture, dtypes_of, noting_launches
from operators.batches import MANY, Case
from operators.table import FAMILIES

from latebind._capture.forms import cuda
from latebind._capture.operators.segment_attention import segment_attention
from latebind.lowering.tensor_ir import ir
from latebind.runtime_ext.gpu import library, products
from latebind.runtime_ext.gpu.kernel import Kernel

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))["WORKLOADS"]
MULTIPROCESSORS, MOST_SHARED_BYTES = 132, 99 * 1024
TRANSFERS = (torch.ops.aten._to_copy.default,)  # of constants from the CPU

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _dry_launches(monkeypatch):
    monkeypatch.setattr(Kernel, "launch", noting_launches(Kernel.launch))


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def workload(name):
    return capture(WORKLOADS[name].model(), *WORKLOADS[name].calls()[0])


def assert_lean(kernels, architectures=(90,)):
    for kernel in kernels:
        for binary in (Binary.of(kernel, each) for each in architectures):
            assert binary.spilled_bytes == 0, f"{kernel.function.__name__} {kernel.constants} spills"
            assert binary.shared_bytes <= MOST_SHARED_BYTES


def test_a_bfloat16_transformer_layer_stays_in_bfloat16_and_stores_no_scores():
    layer = torch.nn.TransformerEncoderLayer(1024, 16, batch_first=True, dtype=torch.bfloat16).eval()
    x = blank(8, 4096, 1024, dtype=torch.bfloat16)
    captured = capture(layer, x)
    calls = captured.ops(ir.Call)
    assert sorted(op.routine for op in calls) == ["attention", *["matmul"] * 4]
    assert set().union(*map(dtypes_of, calls)) == {torch.bfloat16}
    assert captured.dry_run().largest_bytes == 3 * x.nbytes  # the queries, keys and values
    assert_lean(captured.kernels())


def test_a_half_convolution_stays_half_and_a_widened_product_stays_wide():
    def both(x, weight):
        return F.conv2d(x, weight), x[0, 0].float() @ x[0, 1].float()

    captured = capture(both, blank(2, 4, 8, 8, dtype=torch.half), blank(3, 4, 3, 3, dtype=torch.half))
    assert [dtypes_of(op) for op in captured.ops(ir.Call)] == [{torch.half}, {torch.float32}]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.sum(1), (4, 4 << 20)),
        (lambda x: x.softmax(1), (8, 128 << 10)),
        (lambda x: F.group_norm(x, 8), (2, 64, 256, 256)),
    ],
    ids=["sum", "softmax", "group_norm"],
)
def test_a_few_long_rows_fill_the_gpu(function, shape, dynamic):
    call = capture(function, blank(*shape), dynamic=dynamic).dry_run()
    # Only a kernel that combines a few totals may be small.
    assert math.prod(call.grids[0]) >= MULTIPROCESSORS
    assert sum(math.prod(grid) < MULTIPROCESSORS for grid in call.grids) <= 1


def test_many_rows_are_not_split():
    assert len(capture(lambda x: x.softmax(1), blank(2048, 1 << 16)).dry_run().launches) == 1


def test_experts_share_their_launches_and_read_no_size():
    captured = workload("moe_experts")
    launches = captured.dry_run().launches
    assert len(launches) + 1 <= 12, launches  # and one that clears the board
    assert_lean(captured.kernels())


def test_a_scatter_of_rows_checks_each_index_once():
    captured = workload("graph_edge_filter")
    (scatter,) = (each for each in captured.kernels() if each.function.__name__.startswith("scatter"))
    assert Binary.of(scatter).instructions <= 1264 // 3


def test_a_map_of_any_size_moves_whole_vectors():
    (kernel,) = capture(lambda x, y: x * y + 1, blank(33, 77), blank(33, 77)).kernels()
    ptx = Binary.of(kernel).ptx
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx


def test_a_longest_row_that_nothing_uses_is_not_computed():
    assert not workload("jagged_attention_pool").ops(ir.Define)


@pytest.mark.parametrize(
    ("dtype", "widths"),
    [
        (torch.bfloat16, (64, 64)),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(torch.float32, (64, 64)), (torch.float16, (128, 128)), (torch.float32, (0, 0))]
        ),
    ],
    ids=str,
)
def test_jagged_attention_and_late_products_do_not_spill(dtype, widths):
    routines = "segment_attention", "segment_attention_backward"
    kernels = [kernel for name in routines for kernel in library.kernels_of(name, dtype, widths)]
    assert_lean([*kernels, products.kernel_for(dtype, (256, 1024), (1, 256), True, False)], (80, 90))


def test_jagged_attention_is_compiled_for_its_width_and_dtype():
    def attended(q, offsets):
        q = q.view(-1, 4, 64)
        return segment_attention(q, q, q, offsets, offsets, 0.1, False)[0]

    captured = capture(
        attended, blank(100, 256, dtype=torch.bfloat16), blank(5, dtype=torch.int64), dynamic=False
    )
    (kernel,) = (each for each in captured.kernels() if each.constants)
    assert (kernel.constants["Q_WIDTH"], kernel.elements[-1]) == (64, torch.bfloat16)
    assert ".v4" in Binary.of(kernel).ptx


def _ctc_loss(x, labels, lengths):
    return F.ctc_loss(x.log_softmax(2), labels, lengths, lengths // 2)


CUDA_ONLY = {
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        blank(2, 3, 8, 9),
        blank(2, 4, 5, 2),
    ),
    "ctc_loss": (_ctc_loss, blank(12, 3, 5), blank(3, 6, dtype=torch.int64), blank(3, dtype=torch.int64)),
    "RMSNorm": (torch.nn.RMSNorm(8), blank(5, 8)),
    "LSTMCell": (torch.nn.LSTMCell(8, 4), blank(5, 8)),
    "GRUCell": (torch.nn.GRUCell(8, 4), blank(5, 8)),
    "BatchNorm": (torch.nn.BatchNorm2d(3).eval(), blank(2, 3, 8, 9)),
}


@pytest.mark.parametrize("name", CUDA_ONLY)
def test_what_only_cuda_reaches_is_native(name):
    assert not capture(*CUDA_ONLY[name]).ops(ir.Fallback)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in WORKLOADS if name not in ("moe_experts", "graph_edge_filter")]
)
def test_a_workloads_kernels_are_lean(name):
    captured = workload(name)
    assert not captured.ops(ir.Fallback)
    assert_lean(captured.kernels())


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "linear_algebra"])
def test_no_row_of_the_operator_table_falls_back(family):
    faults = []
    for row in FAMILIES[family]:
        case = next(
            x for x in (Case(row, torch.float32), Case(row, torch.int64)) if x.eager(MANY) is not None
        )
        try:
            captured = capture(row, *case.operands(MANY), dynamic=False)
            faults += (
                f"{case}: {op.target}" for op in captured.ops(ir.Fallback) if op.target not in TRANSFERS
            )
        except Exception as error:
            faults.append(f"{case}: {str(error)[:300]!r}")
    assert not faults, "\n".join(faults)


def test_the_forms_for_cuda_give_eagers_results():
    x, grid, weight = torch.randn(12, 3, 5, 6), torch.rand(12, 2, 2, 2), torch.randn(5, 6)
    torch.testing.assert_close(
        cuda.grid_sampler(x, grid, 0, 0, True), torch.grid_sampler(x, grid, 0, 0, True)
    )
    for dtype in (torch.float32, torch.bfloat16):
        arguments = x.to(dtype) / 100, (5, 6), weight.to(dtype)
        torch.testing.assert_close(cuda.rms_norm(*arguments), torch.rms_norm(*arguments))
    given = (
        x[..., 0].log_softmax(2),
        torch.randint(1, 5, (3, 6)),
        torch.tensor([12, 2, 9]),
        torch.tensor([6, 4, 0]),
    )
    for settings in itertools.product([0], range(3), (False, True)):
        for arguments in (given, (given[0][:, 0], *(each[0] for each in given[1:]))):
            torch.testing.assert_close(
                cuda.ctc_loss(*arguments, *settings), torch.ctc_loss(*arguments, *settings)
            )
