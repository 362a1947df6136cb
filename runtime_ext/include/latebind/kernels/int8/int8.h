// How generated code describes the operands of an int8 linear layer or convolution.
#pragma once

#include "latebind/program/core.h"
#include "latebind/program/weight_cache.h"

namespace lb::int8 {

// One number for each sample or output channel or, with no array, the same for all.
template <class T>
struct Each {
  const T* array;
  T all;
  T operator[](i64 index) const { return array ? array[index] : all; }
};

// An integer q stands for (q - zero) * scale.
struct Quantisation {
  Each<f32> scale;
  Each<i64> zero;
};

// An i8 result is round(sum * inverse_scale) + zero. Either kind is then clamped to [low, high].
struct Output {
  f32 low, high;
  f32 inverse_scale = 1, zero = 0;
};

// The tensors that the weight, its quantisation and the bias come from. Those are packed again if these move.
struct Constants {
  const void* tensors[8];
};

// By height and width.
struct Geometry {
  i64 stride[2], padding[2], dilation[2], groups;
};

}  // namespace lb::int8
