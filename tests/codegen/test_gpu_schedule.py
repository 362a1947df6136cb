"""Each decision of the GPU's scheduler. Refresh with EXPECTTEST_ACCEPT=1, then read the diff."""

import pytest
import torch
from expecttest import assert_expected_inline

from latebind.lowering import passes


@pytest.fixture
def unsplit(monkeypatch):
    """Leaves out the chunks of long rows, which would double a kernel's loops."""
    monkeypatch.setattr(passes, "split_long_rows", lambda program: None)


def with_width(rows, width):
    """A matrix whose width is known while compiling."""
    x = torch.randn(rows, width)
    torch._dynamo.mark_static(x, 1)
    return x


def test_a_map_has_a_lane_for_each_element(loop_ir):
    texts = loop_ir("triton", lambda x: x * 2 + 1, torch.randn(5, 9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0, n1), BLOCK = 1024:
  first_row: index = index(block_number(0)) * BLOCK
  size0: index = index(n0 * n1)
  always0: bool = True
  if (first_row + BLOCK) <= size0:
    one tile of BLOCK:
      i0: indexxN = first_row + lane(BLOCK)
      v0: f32xN = in0[i0 if always0]
      out0[i0 if always0] = (v0 * 2) + 1
  else:
    one tile of BLOCK:
      i1: indexxN = first_row + lane(BLOCK)
      mask0: boolxN = i1 < size0
      v1: f32xN = in0[i1 if mask0]
      out0[i1 if mask0] = (v1 * 2) + 1
""",
    )


def test_a_known_row_fits_in_one_tile_and_its_reductions_share_it(loop_ir):
    texts = loop_ir("triton", lambda x: x.sum(1) + x.amax(1), with_width(5, 100))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0), BLOCK = 8:
  first_row: index = index(block_number(0)) * BLOCK
  size0: index = index(n0)
  one tile of BLOCK:
    i0: indexxN = first_row + lane(BLOCK)
    mask0: boolxN = i0 < size0
    total0: sum of f32x128xBLOCK
    total1: max of f32x128xBLOCK
    one tile of 128:
      k0: indexxN = lane(128)
      mask1: boolxN = mask0 & (k0 < 100)
      v0: f32xN = in0[i0 * 100 + k0 if mask1]
      total0 <- v0 if mask1
      total1 <- v0 if mask1
    v1: f32xN = sum_lanes(total0)
    v2: f32xN = max_lanes(total1)
    out0[i0 if mask0] = v1 + v2
""",
    )


def test_a_reduction_down_columns_leaves_most_lanes_to_the_columns(loop_ir):
    texts = loop_ir("triton", lambda x: x.amax(1), torch.randn(20, 5, 9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0, n1, n2), BLOCK = 64:
  first_row: index = index(block_number(0)) * BLOCK
  size0: index = index(n0 * n1)
  size1: index = index(n1)
  size2: index = index(n2)
  size3: index = index(n1 * n2)
  one tile of BLOCK:
    flat0: indexxN = first_row + lane(BLOCK)
    i0: indexxN = modulo(flat0, size1)
    i1: indexxN = quotient(flat0, size1)
    mask0: boolxN = flat0 < size0
    total0: max of f32x16xBLOCK
    tiles of 16 for step0 in 0..size2 by 16:
      k0: indexxN = step0 + lane(16)
      mask1: boolxN = mask0 & (k0 < size2)
      v0: f32xN = in0[i1 * size3 + i0 + k0 * size1 if mask1]
      total0 <- v0 if mask1
    v1: f32xN = max_lanes(total0)
    out0[i1 * size1 + i0 if mask0] = v1
""",
    )


def test_blocks_share_the_columns_of_a_long_row(loop_ir, unsplit):
    texts = loop_ir("triton", lambda x: x / x.sum(1, keepdim=True), torch.randn(20, 9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0, n1), BLOCK = 4:
  first_row: index = index(block_number(0)) * BLOCK
  size0: index = index(n0)
  size1: index = index(n1)
  one tile of BLOCK:
    i0: indexxN = first_row + lane(BLOCK)
    mask0: boolxN = i0 < size0
    total0: sum of f32x256xBLOCK
    tiles of 256 for step0 in 0..size1 by 256:
      k0: indexxN = step0 + lane(256)
      p0: indexxN = i0 * size1 + k0
      mask1: boolxN = mask0 & (k0 < size1)
      v0: f32xN = in0[p0 if mask1]
      total0 <- v0 if mask1
    v1: f32xN = sum_lanes(total0)
    tiles of 256 for step1 in (block_number(1) * 256)..size1 by (block_count(1) * 256):
      i1: indexxN = step1 + lane(256)
      p1: indexxN = i0 * size1 + i1
      mask2: boolxN = mask0 & (i1 < size1)
      v2: f32xN = in0[p1 if mask2]
      out0[p1 if mask2] = v2 / v1
""",
    )


def test_a_bad_index_masks_its_lane_and_an_update_that_may_collide_is_atomic(loop_ir):
    texts = loop_ir(
        "triton",
        lambda x, i, y: x.index_add(0, i, y),
        torch.randn(4),
        torch.tensor([1, 1, 0]),
        torch.randn(3),
    )
    assert_expected_inline(
        texts["scatter_1"],
        """\
kernel scatter_1(in0: f32[], in1: i64[], board: i64[], out0: f32[], n0, n1, stamp), BLOCK = 1024:
  first_row: index = index(block_number(0)) * BLOCK
  size0: index = index(n0)
  one tile of BLOCK:
    i0: indexxN = first_row + lane(BLOCK)
    mask0: boolxN = i0 < size0
    v0: f32xN = in0[i0 if mask0]
    v1: i64xN = in1[i0 if mask0]
    v2: i64xN = checked_index(v1, n1) if mask0, where valid0
    p0: indexxN = index(v2)
    mask1: boolxN = mask0 & valid0
    atomic add out0[p0 if mask1], v0
""",
    )


def test_a_long_scan_starts_each_part_from_the_totals_before_it(loop_ir):
    texts = loop_ir("triton", lambda x: x.cumsum(0), torch.randn(9))
    assert_expected_inline(
        texts["scan_1"],
        """\
kernel scan_1(totals: f64[], in0: f32[], out0: f32[], n0, each), BLOCK = 1024:
  parts: i32xN = lane(1024)
  is_before: boolxN = parts < block_number(0)
  before: f64xN = where(is_before, totals[parts if is_before], 0)
  carry0: sum of f64 from sum_lanes(before)
  size0: index = index(n0)
  start: index = index(block_number(0)) * index(each)
  stop: index = lesser(start + index(each), size0)
  tiles of BLOCK for step0 in start..stop by BLOCK:
    i0: indexxN = step0 + lane(BLOCK)
    mask0: boolxN = i0 < stop
    v0: f32xN = in0[i0 if mask0]
    terms0: f64xN = where(mask0, f64(v0), 0)
    out0[i0 if mask0] = f32(carry0 + running_sum(terms0))
    carry0 <- sum_lanes(terms0)
""",
    )
    assert_expected_inline(
        texts["host"],
        """\
host:
  inputs x0
  t0: tensor f32[s0]
  cut s0 into parts of whole blocks of 1024
  totals: scratch f64[parts]
  if 1 < parts:
    totals_0(x0, totals, s0, part_length) over the parts
  scan_1(totals, x0, t0, s0, part_length) over the parts
  return t0
""",
    )


def test_an_output_of_late_size_makes_the_host_wait_once(loop_ir):
    texts = loop_ir("triton", lambda x: x[x > 0], torch.randn(9))
    assert_expected_inline(
        texts["host"],
        """\
host:
  inputs x0
  marks: scratch bool[s0]
  cut s0 into parts of whole blocks of 1024
  tallies: scratch i64[2 * parts]
  filter_0(x0, marks, tallies, s0, part_length) over the parts
  t0: scratch i64[length(marks)]
  list the marked rows in t0, and count them in board[4]
  free marks
  wait for u0 = board[4]  # an output needs a tensor's shape
  t1: tensor f32[u0]
  map_1(t0, x0, t1, u0) over u0 rows
  free t0
  return t1
""",
    )


def test_a_size_that_only_kernels_need_stays_on_the_device(loop_ir):
    texts = loop_ir("triton", lambda x: x[x[:, 0] > 0].cumsum(1).cumsum(0).sum(0), with_width(9, 8))
    assert_expected_inline(
        texts["host"],
        """\
host:
  inputs x0
  marks: scratch bool[s0]
  cut s0 into parts of whole blocks of 1024
  tallies: scratch i64[2 * parts]
  filter_0(x0, marks, tallies, s0, part_length) over the parts
  t0: scratch i64[length(marks)]
  list the marked rows in t0, and count them in board[4]
  free marks
  t1: scratch f32[capacity(8 * u0, 8 * s0)]
  scan_1(board, t0, x0, t1, 4) over capacity(u0, s0) rows
  free t0
  t2: scratch f32[capacity(8 * u0, 8 * s0)]
  scan_2(board, t1, t2, 4) over 8 rows
  free t1
  t3: scratch f32[capacity(8 * floor_div(u0 + 1023, 1024), 8 * floor_div(s0 + 1023, 1024))]
  map_3(board, t2, t3, 4) over capacity(8 * floor_div(u0 + 1023, 1024), 8 * floor_div(s0 + 1023, 1024)) rows
  free t2
  t4: tensor f32[8]
  map_4(board, t3, t4, 4) over 8 rows
  free t3
  return t4
""",
    )


def test_a_segment_loop_runs_as_long_as_its_longest_lane(loop_ir, unsplit):
    def pooled(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, offsets).sum(1)

    texts = loop_ir("triton", pooled, with_width(9, 8), torch.tensor([0, 2, 2, 9]))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: i64[], in1: f32[], out0: f32[], board: i64[], n0), BLOCK = 64:
  return if board[0] != 0
  first_row: index = index(block_number(0)) * BLOCK
  size0: index = index(8 * n0 - 8)
  one tile of BLOCK:
    flat0: indexxN = first_row + lane(BLOCK)
    i0: indexxN = modulo(flat0, 8)
    i1: indexxN = quotient(flat0, 8)
    mask0: boolxN = flat0 < size0
    v0: i64xN = in0[i1 if mask0]
    p0: indexxN = index(v0)
    v1: i64xN = in0[i1 + 1 if mask0]
    p1: indexxN = index(v1)
    steps0: index = longest(p1 - p0, mask0)
    total0: sum of f32x16xBLOCK
    tiles of 16 for step0 in 0..steps0 by 16:
      k0: indexxN = p0 + step0 + lane(16)
      mask1: boolxN = mask0 & (k0 < p1)
      v2: f32xN = in1[i0 + k0 * 8 if mask1]
      total0 <- v2 if mask1
    v3: f32xN = sum_lanes(total0)
    out0[i1 * 8 + i0 if mask0] = v3
""",
    )
