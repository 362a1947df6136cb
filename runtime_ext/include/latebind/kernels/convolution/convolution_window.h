// How a convolution's taps, pixels and weights line up: what its forward pass and weight gradient share.
#pragma once

#include "latebind/kernels/convolution/convolution.h"
#include "latebind/kernels/products/gemm.h"
#include "latebind/simd/tile.h"

namespace lb::detail {

template <class T>
i64 spatial_size(const View<T, 5>& x) { return x.size[2] * x.size[3] * x.size[4]; }

// Every channel is a group of its own.
inline bool is_depthwise(i64 inputs, i64 outputs, i64 groups) {
  return groups > 1 && inputs == groups && outputs == groups;
}

// Copies a run that may be too short to repay a call of memcpy.
template <class T>
LB_INLINE void copy_run(T* to, const T* from, i64 count) {
  constexpr int width = native::kWidth<T>;
  if (count < width) return native::store_first<T>(to, native::load_first(from, int(count)), int(count));
  for (i64 i = 0; i < count - width; i += width) native::store(to + i, native::load(from + i));
  native::store(to + count - width, native::load(from + count - width));
}

// Counts through the pixels of a batch of images.
struct Pixel {
  const i64* size;  // D, H, W
  i64 index, image, z, y, x;

  Pixel(const i64* size, i64 index) : size(size), index(index) {
    const i64 row = index / size[2], plane = row / size[1];
    image = plane / size[0], z = plane % size[0], y = row % size[1], x = index % size[2];
  }

  void operator++() {
    ++index;
    if (++x == size[2]) x = 0, ++y;
    if (y == size[1]) y = 0, ++z;
    if (z == size[0]) z = 0, ++image;
  }
};

// Finds the input pixels that the taps of an output pixel read.
template <class T>
struct Window {
  View<const T, 5> input;
  const i64 *out_size, *kernel_size;  // D, H, W
  const ConvolutionGeometry& geometry;
  bool transposed;

  i64 taps() const { return kernel_size[0] * kernel_size[1] * kernel_size[2]; }

  // The last pixel of an input line at which a window can start and still end inside.
  i64 last_whole_left() const { return input.size[4] - 1 - (kernel_size[2] - 1) * geometry.dilation[2]; }

  // Negative where the tap falls on padding, or between the pixels of a transposed convolution's input.
  LB_INLINE i64 source(int axis, i64 position, i64 tap) const {
    const i64 stride = geometry.stride[axis], shift = tap * geometry.dilation[axis] - geometry.padding[axis];
    i64 at = transposed ? position - shift : position * stride + shift;
    if (transposed && stride > 1) at = at % stride ? -1 : at / stride;
    return at < input.size[2 + axis] ? at : -1;
  }

  // Calls visit(first tap, input row) for each row of the kernel, with null for a row that does not exist.
  template <class Visit>
  LB_INLINE void for_rows(const Pixel& pixel, const Visit& visit) const {
    for (i64 i = 0, tap = 0; i < kernel_size[0]; ++i) {
      for (i64 j = 0; j < kernel_size[1]; ++j, tap += kernel_size[2]) {
        const i64 z = source(0, pixel.z, i), y = source(1, pixel.y, j);
        const i64 row = (pixel.image * input.size[2] + z) * input.size[3] + y;
        visit(tap, (z | y) < 0 ? nullptr : input.data + row * input.size[4] * input.size[1]);
      }
    }
  }

  // Calls visit(tap, channels) for each tap whose input pixel exists.
  template <class Visit>
  LB_INLINE void for_taps(const Pixel& pixel, const Visit& visit) const {
    for_rows(pixel, [&](i64 tap, const T* row) LB_LAMBDA {
      for (i64 k = 0; row && k < kernel_size[2]; ++k)
        if (const i64 x = source(2, pixel.x, k); x >= 0) visit(tap + k, row + x * input.size[1]);
    });
  }

  // Fills to[pixel, tap, channel] for one group's channels.
  void unfold(T* to, i64 first_pixel, i64 pixels, i64 group) const {
    const i64 channels = input.size[1] / geometry.groups, width = kernel_size[2];
    const i64 depth = taps() * channels, step = input.size[1], gap = geometry.dilation[2] * step;
    const i64 stride = geometry.stride[2], padding = geometry.padding[2], last_left = last_whole_left();
    for (i64 done = 0, count; done < pixels; done += count) {  // a line of the output at a time
      const Pixel start(out_size, first_pixel + done);
      count = lesser(pixels - done, out_size[2] - start.x);
      for_rows(start, [&](i64 tap, const T* row) LB_LAMBDA {
        T* place = to + done * depth + tap * channels;
        for (i64 x = start.x; x < start.x + count; ++x, place += depth) {
          if (const i64 left = x * stride - padding; row && !transposed && left >= 0 && left <= last_left) {
            const T* from = row + left * step + group * channels;
            if (gap == channels) copy_run(place, from, width * channels);
            else for (i64 k = 0; k < width; ++k) copy_run(place + k * channels, from + k * gap, channels);
            continue;
          }
          for (i64 k = 0; k < width; ++k) {
            const i64 at = row ? source(2, x, k) : -1;
            if (at < 0) memset(place + k * channels, 0, channels * sizeof(T));
            else copy_run(place + k * channels, row + at * step + group * channels, channels);
          }
        }
      });
    }
  }
};

// Copies `weight` to the order [output channel, tap, input channel of the group], or with the taps outermost.
template <class T>
void order_weights(lb_host* host, T* ordered, View<const T, 5> weight, const ConvolutionGeometry& geometry,
                   bool taps_first = false) {
  const i64 groups = geometry.groups, taps = spatial_size(weight);
  const i64 *size = weight.size, *stride = weight.stride;
  const bool transposed = geometry.transposed;
  const i64 inputs = transposed ? size[0] / groups : size[1];
  const i64 outputs = transposed ? size[1] * groups : size[0];
  const i64 filter_step = taps_first ? inputs : taps * inputs;
  const i64 tap_step = taps_first ? outputs * inputs : inputs;
  // Spatial dimensions that follow each other in memory are copied as one.
  i64 run = size[4], run_stride = stride[4];
  for (int axis = 3; axis >= 2 && (run == 1 || size[axis] == 1 || stride[axis] == run * run_stride); --axis) {
    if (run == 1) run_stride = stride[axis];
    run *= size[axis];
  }
  const int threads = threads_for(host, double(outputs) * taps * inputs);
  parallel_for(host, threads, outputs, 1, [&](i64 begin, i64 end, int) {
    for (i64 o = begin; o < end; ++o) {
      const i64 filter =
          transposed ? o / size[1] * inputs * stride[0] + o % size[1] * stride[1] : o * stride[0];
      for (i64 tap = 0; tap < taps; tap += run) {
        const i64 row = tap / size[4], start = filter + row / size[3] * stride[2] + row % size[3] * stride[3];
        copy_matrix<T>(ordered + o * filter_step + tap * tap_step, tap_step,
                       {weight.data + start, run_stride, stride[transposed ? 0 : 1]}, run, inputs);
      }
    }
  });
}

// Packs `count` filters, at most a panel's, as panel[tap, input channel, filter]. `spare` is as large.
template <class T>
void pack_filters(T* panel, View<const T, 5> weight, i64 first, i64 count, T* spare) {
  constexpr i64 width = gemm::kPanelWidth<T>;
  const i64 *size = weight.size, *stride = weight.stride, inputs = size[1], taps = spatial_size(weight);
  const T* filters = weight.data + first * stride[0];
  bool is_contiguous = true;
  for (i64 axis = 4, step = 1; axis > 0; step *= size[axis--])
    is_contiguous &= size[axis] == 1 || stride[axis] == step;
  if (count < width) memset(is_contiguous ? spare : panel, 0, taps * inputs * width * sizeof(T));
  if (is_contiguous) copy_matrix<T>(spare, width, {filters, 1, stride[0]}, inputs * taps, count);
  for (Pixel tap(size + 2, 0); tap.index < taps; ++tap, panel += inputs * width) {
    const T* from = filters + tap.z * stride[2] + tap.y * stride[3] + tap.x * stride[4];
    if (!is_contiguous) copy_matrix<T>(panel, width, {from, stride[1], stride[0]}, inputs, count);
    else
      for (i64 i = 0; i < inputs; ++i)
        copy_run(panel + i * width, spare + (i * taps + tap.index) * width, width);
  }
}

// What a WeightCache compares to tell whether its packed weights still apply.
template <class T>
struct ConvolutionKey {
  i64 weight, bias, sizes[5], strides[5], steps[3][3], groups, transposed, variant;

  ConvolutionKey(View<const T, 5> weight, const T* bias, const ConvolutionGeometry& geometry, i64 variant)
      : weight(i64(weight.data)),
        bias(i64(bias)),
        groups(geometry.groups),
        transposed(geometry.transposed),
        variant(variant) {
    memcpy(sizes, weight.size, sizeof sizes), memcpy(strides, weight.stride, sizeof strides);
    for (int axis = 0; axis < 3; ++axis) {
      steps[axis][0] = geometry.stride[axis], steps[axis][1] = geometry.padding[axis];
      steps[axis][2] = geometry.dilation[axis];
    }
  }
};

}  // namespace lb::detail
