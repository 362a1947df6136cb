// One independent FFT in each lane of a register, so that no butterfly needs a shuffle.
#pragma once

#include "latebind/kernels/fft/fft_tables.h"
#include "latebind/simd/tile.h"

namespace lb::fft {

template <class T>
struct ComplexLanes {
  using Part = native::Register<T>;
  Part re, im;

  static LB_INLINE ComplexLanes broadcast(const T* pair) {
    return {native::broadcast(pair[0]), native::broadcast(pair[1])};
  }
  LB_INLINE ComplexLanes operator+(ComplexLanes b) const { return {re + b.re, im + b.im}; }
  LB_INLINE ComplexLanes operator-(ComplexLanes b) const { return {re - b.re, im - b.im}; }
  LB_INLINE ComplexLanes operator*(ComplexLanes b) const {
    return {native::mul_add<T>(re, b.re, -(im * b.im)), native::mul_add<T>(re, b.im, im * b.re)};
  }
};

// The cost of a butterfly grows with the square of its radix.
constexpr i64 kLargestRadix = 127;

// Whether no prime factor of n exceeds kLargestRadix.
bool is_smooth(i64 n);

// The forward transform of a smooth length.
template <class T>
class LaneTransform {
 public:
  explicit LaneTransform(i64 n);

  // Works back and forth between two buffers of n, and returns the one that holds the result.
  ComplexLanes<T>* run(ComplexLanes<T>* input, ComplexLanes<T>* spare) const;

 private:
  i64 n_;
  Table<T> roots_;
};

}  // namespace lb::fft
