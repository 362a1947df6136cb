"""Each decision of the CPU's scheduler. Refresh with EXPECTTEST_ACCEPT=1, then read the diff."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline


def with_width(rows, width):
    """A matrix whose width is known while compiling."""
    x = torch.randn(rows, width)
    torch._dynamo.mark_static(x, 1)
    return x


def test_a_map_is_one_flat_loop_of_vectors_shared_among_threads(loop_ir):
    texts = loop_ir("cpu", lambda x: x * 2 + 1, torch.randn(5, 9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0, n1):
  parallel begin..end in pieces of (n0 * n1) aligned to vector_width, threads for work 4 * n0 * n1:
    vector i0, lanes0 in begin..end:
      out0[i0 if lanes0] = (in0[i0 if lanes0] * 2) + 1
""",
    )


def test_a_gather_with_little_arithmetic_stays_scalar(loop_ir):
    texts = loop_ir("cpu", lambda x, i: x[i], torch.randn(9), torch.tensor([1, 2, 0]))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], in1: i64[], out0: f32[], n0, n1):
  parallel begin..end in pieces of n0, threads for work 4 * n0:
    for i0 in begin..end:
      v0: i64 = wrapped_index(in1[i0], n1)
      out0[i0] = in0[v0]
""",
    )


def test_threads_may_share_a_row_of_unknown_length(loop_ir):
    texts = loop_ir("cpu", lambda x, y: x + y, torch.randn(5, 9), torch.randn(9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], in1: f32[], out0: f32[], n0, n1):
  parallel begin..end in pieces of (n0 * n1) aligned to vector_width, threads for work 4 * n0 * n1:
    for row i0, first..last in begin..end by n1:
      vector i1, lanes0 in first..last:
        out0[i0 * n1 + i1 if lanes0] = in0[i0 * n1 + i1 if lanes0] + in1[i1 if lanes0]
""",
    )


def test_a_short_last_loop_is_unrolled(loop_ir):
    texts = loop_ir("cpu", lambda x: x - x[:, :1], with_width(5, 3))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0):
  parallel begin..end in pieces of n0, threads for work 9 * n0:
    for i0 in begin..end:
      v0: f32 = in0[i0 * 3]
      out0[i0 * 3] = v0 - v0
      out0[i0 * 3 + 1] = in0[i0 * 3 + 1] - v0
      out0[i0 * 3 + 2] = in0[i0 * 3 + 2] - v0
""",
    )


def test_reductions_over_one_row_share_a_loop(loop_ir):
    texts = loop_ir("cpu", lambda x: x.sum(1) + x.amax(1), torch.randn(5, 9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0, n1):
  parallel begin..end in pieces of n0, threads for work 4 * n0 + n0 * n1:
    for i0 in begin..end:
      acc0: cascaded sum of f32xN
      acc1: max of f32xN
      vector i1, lanes0 in 0..n1:
        v0: f32xN = in0[i0 * n1 + i1 if lanes0]
        acc0 <- v0 if lanes0
        acc1 <- v0 if lanes0
      v1: f32 = sum_lanes(acc0)
      v2: f32 = max_lanes(acc1)
      out0[i0] = v1 + v2
""",
    )


def test_a_sum_of_middling_length_is_interleaved(loop_ir):
    texts = loop_ir("cpu", lambda x: x.sum(1), with_width(5, 100))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0):
  parallel begin..end in pieces of n0, threads for work 102 * n0:
    for i0 in begin..end:
      acc0: interleaved sum of f32xN
      vector i1, lanes0 in 0..100:
        acc0 <- in0[i0 * 100 + i1 if lanes0] if lanes0
      v0: f32 = sum_lanes(acc0)
      out0[i0] = v0
""",
    )


def test_softmax_keeps_its_exponentials_in_a_row(loop_ir):
    texts = loop_ir("cpu", lambda x: x.softmax(1), torch.randn(5, 9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0, n1):
  parallel begin..end in pieces of n0, threads for work 20 * n0 * n1 + 6 * n0:
    row0: scratch f32[n1]
    for i0 in begin..end:
      acc0: max of f32xN
      vector i1, lanes0 in 0..n1:
        v0: f32xN = in0[i0 * n1 + i1 if lanes0]
        acc0 <- v0 if lanes0
      v1: f32 = max_lanes(acc0)
      acc1: cascaded sum of f32xN
      vector i2, lanes1 in 0..n1:
        v2: f32xN = in0[i0 * n1 + i2 if lanes1]
        v3: f32xN = exp(v2 - v1)
        row0[i2] = v3
        acc1 <- v3 if lanes1
      v4: f32 = sum_lanes(acc1)
      v5: f32 = 1 / v4
      vector i3, lanes2 in 0..n1:
        v6: f32xN = row0[i3]
        out0[i0 * n1 + i3 if lanes2] = v6 * v5
""",
    )


def test_a_reduction_down_columns_takes_a_tile_of_them(loop_ir):
    texts = loop_ir("cpu", lambda x: x.amax(1), torch.randn(20, 5, 9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0, n1, n2):
  parallel begin..end in pieces of (n0 * n1) aligned to vector_width, threads for work 2 * n0 * n1 + n0 * n1 * n2:
    for row i0, first..last in begin..end by n1:
      for tile0 in first..last by 512:
        tile_end0: i64 = lesser(last, tile0 + 512)
        acc0: max of f32xN for each of tile0..tile_end0, at most 512
        for i1 in 0..n2:
          vector i2, lanes0 in tile0..tile_end0:
            acc0[i2] <- in0[i0 * n1 * n2 + i2 + i1 * n1 if lanes0]
          end row of acc0
        row0: stack f32[512]
        vector i3, lanes1 in tile0..tile_end0:
          row0[i3 - tile0] = acc0[i3]
        vector i4, lanes2 in tile0..tile_end0:
          out0[i0 * n1 + i4 if lanes2] = row0[i4 - tile0]
""",
    )


def test_a_scan_is_serial_along_its_axis(loop_ir):
    texts = loop_ir("cpu", lambda x: x.cumsum(0), torch.randn(9))
    assert_expected_inline(
        texts["scan_0"],
        """\
kernel scan_0(in0: f32[], out0: f32[], n0):
  parallel begin..end in pieces of n0, one thread:
    running: sum of f64
    for i0 in begin..end:
      running <- f64(in0[i0])
      out0[i0] = f32(running)
""",
    )


def test_a_filter_leaves_bits_that_its_reader_lists_in_runs(loop_ir):
    texts = loop_ir("cpu", lambda x: x[x > 0], torch.randn(9))
    assert_expected_inline(
        texts["filter_0"],
        """\
kernel filter_0(selection, in0: f32[], n0):
  parallel begin..end in blocks of selection, threads for work 3 * n0:
    vector i0, lanes0 in begin..end:
      mark selection[i0] = lanes0 & (0 < in0[i0 if lanes0])
""",
    )
    assert_expected_inline(
        texts["map_1"],
        """\
kernel map_1(selection, in0: f32[], out0: f32[], n0):
  parallel begin..end in pieces of n0, threads for work 3 * n0:
    for kept rows[first..last] in begin..end of selection:
      for i0 in first..last:
        out0[i0] = in0[rows[i0]]
""",
    )
    assert_expected_inline(
        texts["host"],
        """\
host:
  inputs x0
  t0: selection[s0]
  filter_0(t0, x0, s0)
  u0 = count(t0)
  t1: tensor f32[u0]
  map_1(t0, x0, t1, u0)
  free t0
  return t1
""",
    )


def test_results_under_one_mask_share_a_branch(loop_ir):
    def both(x):
        kept, first, second = x > 0, x.clone(), -x
        logarithm = x[kept].log()
        first[kept], second[kept] = logarithm + 1, logarithm * 2
        return first, second

    text = loop_ir("cpu", both, torch.randn(9))["map_0"]
    assert (text.count("out1["), text.count("if any"), text.count("log(")) == (1, 1, 1)


def test_streams_are_prefetched_where_one_waits_for_a_mask(loop_ir):
    arguments = torch.randn(9), torch.randn(9)
    assert loop_ir("cpu", lambda x, y: y[x > 0].sum(), *arguments)["map_0"].count("prefetch") == 2
    assert "prefetch" not in loop_ir("cpu", lambda x, y: (x * y).sum(), *arguments)["map_0"]


def test_a_costly_sum_under_a_mask_compresses_its_operand(loop_ir):
    texts = loop_ir("cpu", lambda x: x[x > 0].log().sum(), torch.randn(9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0):
  parallel begin..end in pieces of floor_div(n0 + 8191, 8192), threads for work 19 * n0 + 3 * floor_div(n0 + 8191, 8192):
    for i0 in begin..end:
      acc0: cascaded sum of f32xN
      for tile0 in (i0 * 8192)..minimum(i0 * 8192 + 8192, n0) by 1024:
        tile_end0: i64 = lesser(minimum(i0 * 8192 + 8192, n0), tile0 + 1024)
        kept0: stack f32[vector_width + 1024]
        var count0: i64 = 0
        vector i1, lanes0 in tile0..tile_end0:
          v0: f32xN = in0[i1 if lanes0]
          if any lanes1 = lanes0 & (0 < v0):
            compress kept0[count0..] = v0 if lanes1
            count0 = count0 + count_lanes(lanes1)
        vector i2, lanes2 in 0..count0:
          v1: f32xN = kept0[i2 if lanes2]
          acc0 <- log(where(lanes2, v1, 1)) if lanes2
      v2: f32 = sum_lanes(acc0)
      out0[i0] = v2
""",
    )


def test_threads_own_the_rows_of_a_scatter_and_prefetch_them(loop_ir):
    texts = loop_ir(
        "cpu",
        lambda x, i, y: x.index_add(0, i, y),
        with_width(4, 32),
        torch.tensor([1, 1, 0]),
        with_width(3, 32),
    )
    assert_expected_inline(
        texts["scatter_1"],
        """\
kernel scatter_1(in0: i64[], out0: f32[], in1: f32[], n0, n1):
  parallel begin..end in shares of n1, threads for work 66 * n0:
    for i0, ahead in 0..n0 whose row is in begin..end:
      v0: i64 = checked_index(in0[i0], n1)
      yield v0
    do:
      prefetch 32 from out0[in0[ahead] * 32]
      v1: i64 = checked_index(in0[i0], n1)
      vector i1, lanes0 in 0..32:
        out0[i1 + v1 * 32 if lanes0] = out0[i1 + v1 * 32 if lanes0] + in1[i0 * 32 + i1 if lanes0]
""",
    )


def test_threads_own_the_rows_of_a_scatter_whose_updates_are_reduced(loop_ir):
    arguments = with_width(4, 32), torch.tensor([1, 1, 0]), with_width(3, 32)
    texts = loop_ir("cpu", lambda x, i, y: x.index_add(0, i, y.softmax(1)), *arguments)
    assert "whose row is in" in texts["scatter_1"]
    assert "max_lanes" in texts["scatter_1"]


def test_a_narrow_scatter_that_may_collide_runs_on_one_thread(loop_ir):
    texts = loop_ir(
        "cpu", lambda x, i, y: x.index_add(0, i, y), torch.randn(4), torch.tensor([1, 1, 0]), torch.randn(3)
    )
    assert_expected_inline(
        texts["scatter_1"],
        """\
kernel scatter_1(in0: f32[], out0: f32[], in1: i64[], n0, n1):
  parallel begin..end in pieces of n0, one thread:
    for i0 in begin..end:
      v0: i64 = checked_index(in1[i0], n1)
      out0[v0] = out0[v0] + in0[i0]
""",
    )


def test_segments_are_shared_by_their_elements(loop_ir):
    def pooled(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, offsets).sum(1)

    texts = loop_ir("cpu", pooled, with_width(9, 8), torch.tensor([0, 2, 2, 9]))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: i64[], in1: f32[], out0: f32[], n0, n1):
  parallel begin..end in (n0 - 1) segments of in0 by 8, threads for work 18 * n0 + 8 * n1 - 18:
    for row i0, first..last in begin..end by 8:
      acc0: cascaded sum of f32xN for each of first..last, at most 8
      for i1 in in0[i0]..in0[i0 + 1]:
        vector i2, lanes0 in first..last:
          acc0[i2] <- in1[i2 + i1 * 8 if lanes0]
        end row of acc0
      row0: stack f32[8]
      vector i3, lanes1 in first..last:
        row0[i3 - first] = acc0[i3]
      vector i4, lanes2 in first..last:
        out0[i0 * 8 + i4 if lanes2] = row0[i4 - first]
""",
    )


def test_a_guarded_load_runs_under_a_mask(loop_ir):
    texts = loop_ir("cpu", lambda x: F.pad(x, (2, 0)), torch.randn(9))
    assert_expected_inline(
        texts["map_0"],
        """\
kernel map_0(in0: f32[], out0: f32[], n0):
  parallel begin..end in pieces of (n0 + 2) aligned to vector_width, threads for work 4 * n0 + 8:
    vector i0, lanes0 in begin..end:
      v0: i64xN = iota(i0) - 2
      v1: boolxN = 0 <= v0
      var v2: f32xN = broadcast(0)
      if any lanes1 = lanes0 & v1:
        v2 = where(lanes1, in0[i0 - 2 if lanes1], v2)
      out0[i0 if lanes0] = v2
""",
    )
