"""What the passes make of small programs. Refresh with EXPECTTEST_ACCEPT=1, then read the diff."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from latebind.lowering.passes import optimise
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.printer import program_text
from latebind.lowering.tensor_ir.verifier import InvalidProgram, verify
from support import Interpreted, assert_agrees


def ir_after(stage, function, *args):
    """The IR after a stage. The program is verified after every stage, and compared with eager."""
    texts = {}

    def record(name, program):
        verify(program)
        texts[name] = program_text(program, locations=False)

    assert_agrees(Interpreted(function, lambda program: optimise(program, after=record)), function, [args])
    return texts[stage]


def test_a_selection_fuses_into_its_sum():
    assert_expected_inline(
        ir_after("fuse_filters", lambda x: x[x > 0].sum(), torch.randn(8)),
        """\
func(%x0: f32[s0]):
  %t0: f32[] = map sum(i0 < s0 if 0 < %x0[i0]: %x0[i0])
  yield %t0
""",
    )


def test_two_selections_by_one_mask_share_a_count():
    def both(x, y):
        return x[x > 0], y[x > 0]

    assert_expected_inline(
        ir_after("fuse_filters", both, torch.randn(8), torch.randn(8)),
        """\
func(%x0: f32[s0], %x1: f32[s0]):
  %t0: i64[u0], u0 <= s0 = filter(i0 < s0) 0 < %x0[i0]
  %t1: f32[u0], %t2: f32[u0] = map %x0[%t0[i0]], %x1[%t0[i0]]
  yield %t1, %t2
""",
    )


def test_a_masked_mean_counts_in_the_same_loop():
    assert_expected_inline(
        ir_after("fuse_filters", lambda x: x[x > 0].mean(), torch.randn(8)),
        """\
func(%x0: f32[s0]):
  %t0: f32[] = map sum(i0 < s0 if e0: %x0[i0]) / f32(sum(i0 < s0 if e0: 1))
      with e0 = 0 < %x0[i0]
  yield %t0
""",
    )


def test_assignment_through_a_mask_is_one_predicated_pass():
    def assign(x, keep):
        out = x.clone()
        out[keep] = x[keep].exp()
        return out

    assert_expected_inline(
        ir_after("fuse_filters", assign, torch.randn(8, 3), torch.rand(8) > 0.5),
        """\
func(%x0: f32[s0, s1], %x1: bool[s0]):
  %t0: f32[s0, s1] = map exp(%x0[i0, i1]) if %x1[i0] else %x0[i0, i1]
  yield %t0
""",
    )


def test_the_mask_of_nonzero_is_never_stored():
    def peaks(x):
        rows, columns = torch.nonzero(x.exp() > 2, as_tuple=True)
        return x[rows, columns] + rows

    assert_expected_inline(
        ir_after("fuse_filters", peaks, torch.randn(5, 7)),
        """\
func(%x0: f32[s0, s1]):
  %t0: i64[u0], u0 <= s0 * s1 = filter(i0 < s0 * s1) 2 < exp(%x0[i0 // s1, i0 % s1])
  %t1: f32[u0] = map %x0[e0, %t0[i0] % s1] + f32(e0)
      with e0 = %t0[i0] // s1
  yield %t1
""",
    )


def test_a_filtered_gather_feeds_its_scatter():
    def propagate(x, source, target, keep):
        return torch.zeros_like(x).index_add(0, target[keep], x[source[keep]] * 2)

    args = torch.randn(5, 3), torch.randint(5, (9,)), torch.randint(5, (9,)), torch.rand(9) > 0.5
    assert_expected_inline(
        ir_after("fuse_filters", propagate, *args),
        """\
func(%x0: f32[s0, s1], %x1: i64[s2], %x2: bool[s2], %x3: i64[s2]):
  %t0: i64[u0], u0 <= s2 = filter(i0 < s2) %x2[i0]
  %t1: f32[s0, s1] = map 0
  %t2: f32[s0, s1] = scatter(i0 < u0, i1 < s1) %t1[index(%x1[%t0[i0]], s0), i1] += %x0[index(%x3[%t0[i0]], s0), i1] * 2
  %t3: f32[s0, s1] = map %t2[i0, i1]
  yield %t3
""",
    )


def test_rows_are_compacted_once_before_a_matmul():
    args = torch.randn(9, 4), torch.randn(3, 4), torch.rand(9) > 0.5
    assert_expected_inline(
        ir_after("plan_memory", lambda x, w, keep: F.linear(x[keep], w).abs(), *args),
        """\
func(%x0: f32[s0, s1], %x1: bool[s0], %x2: f32[s2, s1]):
  %t0: i64[u0], u0 <= s0 = filter(i0 < s0) %x1[i0]
  allocate %t1
  %t1: f32[1, u0, s1] = map %x0[%t0[i0], i1]
  %t2: f32[1, s1, s2]{s1 * s2, 1, s1} in %x2 = view %x2 from 0
  free %t0
  allocate %t3
  %t3: f32[1, u0, s2] = matmul(left=%t1, right=%t2, bias=None, frozen=False)
  free %t1
  allocate %t4
  %t4: f32[u0, s2] = map abs(%t3[0, i0, i1])
  free %t3
  yield %t4
""",
    )


def test_softmax_is_one_kernel():
    assert_expected_inline(
        ir_after("fuse_maps", lambda x: (x * 2).softmax(1), torch.randn(4, 9)),
        """\
func(%x0: f32[s0, s1]):
  %t0: f32[s0, s1] = map e1 * (1 / sum(i1 < s1: e1))
      with e0 = %x0[i0, i1] * 2
      with e1 = exp(e0 - max(i1 < s1: e0))
  yield %t0
""",
    )


def test_a_ragged_softmax_loops_over_segments():
    def pool(values, offsets):
        rows = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=0, max_seqlen=9)
        return (rows.softmax(1) * rows).sum(1)

    assert_expected_inline(
        ir_after("fuse_maps", pool, torch.randn(9, 5), torch.tensor([0, 4, 4, 9])),
        """\
func(%x0: i64[s0], %x1: f32[s1, s2]):
  %t0: i64[s0] = checked_offsets(offsets=%x0, total=s1)
  %t1: i64[s1] = segment_ids(offsets=%t0)
  %t2: f32[s0 - 1, s2] = map sum(i2 in %t0[i0]..e0: (e1 / sum(i2 in %t0[i0]..e0: e1)) * %x1[i2, i1])
      with e0 = %t0[i0 + 1]
      with e1 = exp(%x1[i2, i1] - max(i2 in %t0[i0]..e0: %x1[i2, i1]))
  yield %t2
""",
    )


def test_an_input_is_updated_in_place():
    def update(cache, position, rows):
        cache[position] = rows

    args = torch.zeros(6, 3), torch.tensor([4, 1]), torch.randn(2, 3)
    assert_expected_inline(
        ir_after("plan_memory", update, *args),
        """\
func(%x0: f32[s0, s1], %x1: i64[s2], %x2: f32[s3, s4]):
  check s4 == s1
  check s3 == s2
  %t0: f32[s0, s1] in %x0 = scatter(i0 < s2, i1 < s1) %x0[index(%x1[i0], s0), i1] = %x2[i0, i1]
  store %x0, %t0
  yield
""",
    )


def test_a_freed_buffer_serves_the_next_of_its_size():
    def chain(x):
        return x[x > 0].cumsum(0).flip(0).cumsum(0).flip(0).cumsum(0).sum()

    assert_expected_inline(
        ir_after("plan_memory", chain, torch.randn(8)),
        """\
func(%x0: f32[s0]):
  %t0: i64[u0], u0 <= s0 = filter(i0 < s0) 0 < %x0[i0]
  allocate %t1
  %t1: f32[u0] = scan add along i0: f64(%x0[%t0[i0]])
  free %t0
  allocate %t2
  %t2: f32[u0] = scan add along i0: f64(%t1[-i0 + u0 - 1])
  %t3: f32[u0] in %t1 = scan add along i0: f64(%t2[-i0 + u0 - 1])
  free %t2
  allocate %t4
  %t4: f32[floor_div(u0 + 8191, 8192)] = map sum(i1 in (i0 * 8192)..minimum(i0 * 8192 + 8192, u0): %t3[i1])
  free %t1
  allocate %t5
  %t5: f32[] = map f32(sum(i0 < floor_div(u0 + 8191, 8192): f64(%t4[i0])))
  free %t4
  yield %t5
""",
    )


def test_the_verifier_rejects_a_count_used_before_its_filter():
    compiled = Interpreted(lambda x: torch.ones(x[x > 0].shape))
    compiled(torch.randn(8))
    ops = compiled.programs[0].body.ops
    (selection,) = [op for op in ops if isinstance(op, ir.Filter)]
    ops.remove(selection)
    ops.insert(-1, selection)
    with pytest.raises(InvalidProgram, match="not defined there"):
        verify(compiled.programs[0])


def test_a_softmax_weighted_sum_divides_once():
    assert_expected_inline(
        ir_after("shape_reductions", lambda x: (x.softmax(1) * x).sum(1), torch.randn(3, 8)),
        """\
func(%x0: f32[s0, s1]):
  %t0: f32[s0] = map (e2 / e1) if ((1 <= abs(e1)) & (abs(e2) < inf)) else sum(i1 < s1: (e0 * (1 / e1)) * %x0[i0, i1])
      with e0 = exp(%x0[i0, i1] - max(i1 < s1: %x0[i0, i1]))
      with e1 = sum(i1 < s1: e0)
      with e2 = sum(i1 < s1: e0 * %x0[i0, i1])
  yield %t0
""",
    )


def test_a_filter_tests_its_cheap_condition_first():
    assert_expected_inline(
        ir_after("shape_reductions", lambda x: torch.nonzero((x.sin() > x.cos()) & (x > 1)), torch.randn(8)),
        """\
func(%x0: f32[s0]):
  %t0: i64[u0], u0 <= s0 = filter(i0 < s0) (cos(%x0[i0]) < sin(%x0[i0])) if (1 < %x0[i0]) else False
  %t1: i64[u0, 1] = map %t0[i0]
  yield %t1
""",
    )


def test_a_load_that_only_its_loop_makes_safe_is_guarded():
    def scaled_by_first(x):
        kept = x[x > 0].cumsum(0)
        return (kept[:1] * kept).sum()

    assert "[0] if (0 < u0) else 0" in ir_after("shape_reductions", scaled_by_first, torch.randn(8))


def test_a_guard_tests_the_index_and_not_only_for_emptiness():
    def scaled_by_second(x):
        kept = x[x > 0].cumsum(0)
        return (kept[1:2] * kept[1:]).sum()

    text = ir_after("shape_reductions", scaled_by_second, torch.rand(8) + 1)
    assert "[min(1, u0)] if (min(1, u0) < u0) else 0" in text


def test_a_table_of_pairs_reads_its_columns_from_a_transposed_copy():
    def distances(a, b):
        return (a[:, None] - b).abs().sum(-1)

    assert_expected_inline(
        ir_after("shape_reductions", distances, torch.randn(5, 3), torch.randn(7, 3)),
        """\
func(%x0: f32[s0, s1], %x1: f32[s2, s1]):
  %t0: f32[s1, s2] = map %x1[i1, i0]
  %t1: f32[s0, s2] = map sum(i2 < s1: abs(%x0[i0, i2] - %t0[i2, i1]))
  yield %t1
""",
    )


def test_rows_that_two_products_read_are_gathered_once():
    def both(x, index):
        rows = x[index]
        return rows.T @ rows

    assert ir_after("plan_memory", both, torch.randn(5, 4), torch.tensor([1, 3, 1])).count("index(") == 1
