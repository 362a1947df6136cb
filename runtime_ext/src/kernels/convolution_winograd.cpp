// A patch of 4 x 4 input pixels gives 2 x 2 results. Patches and filters are transformed to 16 points, at
// every point a matrix product sums over the channels, and the 16 sums are transformed back. The coefficients
// are only 1 and 1/2, so it rounds about as the direct way does, and a result reads only its own window.
#include "latebind/kernels/convolution/convolution_winograd.h"

#include "latebind/kernels/convolution/convolution_window.h"
#include "latebind/kernels/products/product_blocks.h"
#include "latebind/program/loops.h"
#include "latebind/program/tasks.h"

namespace lb::detail {
namespace {

using V = Vec<f32>;

constexpr AllLanes kAll;
constexpr int kPoints = 16;
// A task takes this many output channels, so its filters are one run of memory.
constexpr i64 kColumns = 64;
static_assert(kColumns % gemm::kPanelWidth<f32> == 0);

// The room for one point's matrix. The extra keeps the 16 of them out of each other's cache sets.
i64 plane_size(i64 rows, i64 columns) { return padded(rows * columns) | 16; }

// Fills packed[block of columns, point, panel]. Every block but the last has kColumns.
void transform_filters(lb_host* host, f32* packed, View<const f32, 5> weight) {
  constexpr i64 width = gemm::kPanelWidth<f32>;
  const i64 outputs = weight.size[0], inputs = weight.size[1], tap_size = inputs * width;
  const int threads = threads_for(host, 16. * outputs * inputs);
  const Workspaces<f32> spaces(host, threads, 2 * 9 * tap_size);
  parallel_for(host, threads, outputs, width, [&](i64 begin, i64 end, int thread) {
    f32* taps = spaces[thread];
    for (i64 column = begin; column < end; column += width) {
      pack_filters(taps, weight, column, lesser(width, outputs - column), taps + 9 * tap_size);
      const i64 block = column / kColumns * kColumns;
      const i64 point_step = gemm::packed_size<f32>(lesser(kColumns, outputs - block), inputs);
      f32* panel = packed + (block * kPoints + column - block) * inputs;
      const auto spread = [](V a, V b, V c, V* to) LB_LAMBDA {
        to[0] = a, to[1] = (a + c + b) * 0.5f, to[2] = (a + c - b) * 0.5f, to[3] = c;
      };
      for (i64 i = 0; i < tap_size; i += kLanes) {
        const auto tap = [&](int number) LB_LAMBDA { return load(taps + number * tap_size + i, kAll); };
        V down[3][4], across[4];
        LB_UNROLL for (int x = 0; x < 3; ++x) spread(tap(x), tap(3 + x), tap(6 + x), down[x]);
        LB_UNROLL for (int y = 0; y < 4; ++y) {
          spread(down[0][y], down[1][y], down[2][y], across);
          LB_UNROLL for (int x = 0; x < 4; ++x) store(panel + (4 * y + x) * point_step + i, across[x], kAll);
        }
      }
    }
  });
}

// Calls body(i) for vectors that cover [0, count), which is at least kLanes. The last may overlap.
template <class Body>
LB_INLINE void for_whole_vectors(i64 count, Body body) {
  for (i64 i = 0; i < count; i += kLanes) body(lesser(i, count - kLanes));
}

struct Winograd {
  View<f32, 5> out;
  View<const f32, 5> input;
  const f32* bias;
  const ConvolutionGeometry& geometry;
  const Epilogue& epilogue;
  const i64 inputs = input.size[1], outputs = out.size[1], height = out.size[3], width = out.size[4];
  const i64 grid[3] = {1, ceil_div(height, 2), ceil_div(width, 2)};  // of patches

  // Fills points[point, patch, channel].
  void transform_patches(f32* points, i64 plane, Block block, const f32* zeros) const {
    for (Pixel patch(grid, block.row); patch.index < block.row + block.rows; ++patch, points += inputs) {
      const f32* pixels[4][4];
      LB_UNROLL for (int i = 0; i < 4; ++i) {
        const uint64_t y = 2 * patch.y + i - geometry.padding[1];
        const f32* line = input.data + (patch.image * input.size[3] + y) * input.size[4] * inputs;
        LB_UNROLL for (int j = 0; j < 4; ++j) {
          const uint64_t x = 2 * patch.x + j - geometry.padding[2];
          pixels[i][j] =
              y < uint64_t(input.size[3]) && x < uint64_t(input.size[4]) ? line + x * inputs : zeros;
        }
      }
      const auto mix = [](V a, V b, V c, V d, V* to) LB_LAMBDA {
        to[0] = a - c, to[1] = b + c, to[2] = c - b, to[3] = b - d;
      };
      for_whole_vectors(inputs, [&](i64 channel) LB_LAMBDA {
        V across[4][4], down[4];
        LB_UNROLL for (int i = 0; i < 4; ++i) {
          const auto pixel = [&](int j) LB_LAMBDA { return load(pixels[i][j] + channel, kAll); };
          mix(pixel(0), pixel(1), pixel(2), pixel(3), across[i]);
        }
        LB_UNROLL for (int j = 0; j < 4; ++j) {
          mix(across[0][j], across[1][j], across[2][j], across[3][j], down);
          LB_UNROLL for (int i = 0; i < 4; ++i) store(points + (4 * i + j) * plane + channel, down[i], kAll);
        }
      });
    }
  }

  // From sums[point, patch, kColumns]. Returns whether all were finite.
  bool write_results(const f32* sums, i64 plane, Block block) const {
    V not_finite = 0;
    f32 unwanted[kColumns];
    for (Pixel patch(grid, block.row); patch.index < block.row + block.rows; ++patch, sums += kColumns) {
      const i64 first = (patch.image * height + 2 * patch.y) * width + 2 * patch.x;
      const i64 lines = lesser(2, height - 2 * patch.y), pixels = lesser(2, width - 2 * patch.x);
      f32* to[2][2];
      LB_UNROLL for (int i = 0; i < 2; ++i) {
        f32* line = out.data + (first + i * width) * outputs + block.column;
        LB_UNROLL for (int j = 0; j < 2; ++j)
          to[i][j] = i < lines && j < pixels ? line + j * outputs : unwanted;
      }
      for_whole_vectors(block.columns, [&](i64 column) LB_LAMBDA {
        V down[2][4];
        LB_UNROLL for (int j = 0; j < 4; ++j) {
          const auto sum = [&](int i) LB_LAMBDA { return load(sums + (4 * i + j) * plane + column, kAll); };
          const V b = sum(1), c = sum(2);
          down[0][j] = sum(0) + (b + c), down[1][j] = (b - c) - sum(3);
        }
        const V shift = bias ? load(bias + block.column + column, kAll) : V(0);
        LB_UNROLL for (int i = 0; i < 2; ++i) {
          const V* x = down[i];
          const V left = x[0] + (x[1] + x[2]), right = (x[1] - x[2]) - x[3];
          not_finite += (left + right) * 0.f;
          store(to[i][0] + column, left + shift, kAll);
          store(to[i][1] + column, right + shift, kAll);
        }
      });
      // Each run of patches in one line has now filled two runs of pixels.
      if (patch.x + 1 < grid[2] && patch.index + 1 < block.row + block.rows) continue;
      const i64 before = 2 * lesser(patch.x, patch.index - block.row);
      for (i64 i = 0; i < lines; ++i)
        epilogue.apply(out.data, outputs,
                       {first + i * width - before, before + pixels, block.column, block.columns});
    }
    return all(not_finite == 0.f);
  }

  bool run(lb_host* host, const f32* filters) const {
    const i64 patches = out.size[0] * grid[1] * grid[2];
    const int threads = threads_for(host, kPoints * gemm::work_of(patches, outputs, inputs));
    // With few channels everything fits in L2. With many, more patches repay each reading of the filters.
    const i64 most_rows = inputs * outputs <= 8192 ? 24 : 54;
    i64 down = ceil_div(patches, most_rows);
    if (down > 1 || outputs < threads * kColumns) down = ceil_div(down, threads) * threads;
    const i64 rows = lesser(patches, gemm::even_block(patches, ceil_div(patches, down), gemm::kTileRows));
    const gemm::Blocks blocks{patches, outputs, rows, kColumns};

    const i64 in_plane = plane_size(rows, inputs), out_plane = plane_size(rows, kColumns);
    const Workspaces<f32> spaces(host, threads, kPoints * (in_plane + out_plane));
    const Scratch<f32> zeros(host, inputs);
    memset(zeros, 0, inputs * sizeof(f32));
    bool is_finite = true;
    share_tasks(host, threads, blocks.count, [&](i64 task, int thread) {
      const Block block = blocks[task];
      f32 *points = spaces[thread], *sums = points + kPoints * in_plane;
      if (spaces.turns_to(thread, block.row)) transform_patches(points, in_plane, block, zeros);
      const f32* panels = filters + block.column * kPoints * inputs;
      for (int point = 0; point < kPoints; ++point, panels += gemm::packed_size<f32>(block.columns, inputs)) {
        const Matrix<f32> a{points + point * in_plane, inputs, 1}, b = gemm::as_packed(panels, inputs);
        f32* to = sums + point * out_plane;
        const gemm::Product<f32> product{block.rows, block.columns, inputs, to, kColumns, a, b, {}, 0, true};
        gemm::multiply<f32>(product, nullptr);
      }
      if (!write_results(sums, out_plane, block)) __atomic_store_n(&is_finite, false, __ATOMIC_RELAXED);
    });
    return is_finite;
  }
};

}  // namespace

bool suits_winograd(View<f32, 5> out, View<const f32, 5> weight, const ConvolutionGeometry& geometry,
                    bool is_frozen) {
  constexpr i64 kLeastChannels = 32, kLeastPixelsToTransformFilters = 160;
  for (int axis = 1; axis < 3; ++axis)
    if (weight.size[2 + axis] != 3 || geometry.stride[axis] != 1 || geometry.dilation[axis] != 1)
      return false;
  if (geometry.transposed || geometry.groups != 1 || weight.size[2] != 1 || geometry.padding[0]) return false;
  if (out.size[2] != 1 || geometry.stride[0] != 1 || (weight.size[0] - 1) % kColumns + 1 < kLanes)
    return false;
  // A frozen layer must choose alike in every call, or it would pack its weights again.
  return lesser(weight.size[0], weight.size[1]) >= kLeastChannels &&
         (is_frozen || out.size[0] * spatial_size(out) >= kLeastPixelsToTransformFilters);
}

bool convolve_by_winograd(lb_host* host, View<f32, 5> out, View<const f32, 5> input,
                          View<const f32, 5> weight, const f32* bias, const ConvolutionGeometry& geometry,
                          WeightCache* frozen, const Epilogue& epilogue) {
  const Winograd winograd{out, input, bias, geometry, epilogue};
  const i64 size = kPoints * gemm::packed_size<f32>(weight.size[0], weight.size[1]);
  const auto fill = [&](f32* packed) { transform_filters(host, packed, weight); };
  if (frozen) {
    const ConvolutionKey<f32> key(weight, bias, geometry, kPoints);
    return winograd.run(host, frozen->array<f32>(key, size, fill)->elements);
  }
  const Scratch<f32> packed(host, size);
  fill(packed);
  return winograd.run(host, packed);
}

}  // namespace lb::detail
