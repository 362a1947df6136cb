#include "latebind/kernels/epilogue.h"

#include "latebind/program/loops.h"
#include "latebind/simd/math.h"

namespace lb {
namespace {

using V = Vec<f32>;

// x times the normal distribution at x, whose tail is 2 to a polynomial. That is within 1e-7 of it, which is
// all that 1 + erf keeps. The vectors go through each stage together, or they would wait on its latency.
template <int N>
LB_INLINE void gelu(V (&x)[N]) {
  const auto settle = [](V& y) LB_LAMBDA {
    LB_FOR_PARTS(V, y.parts[part] = native::in_register<f32>(y.parts[part]));
  };
  V y[N];
  Vec<i32> exponents[N];
  LB_UNROLL for (int i = 0; i < N; ++i) {
    y[i] = detail::polynomial(detail::below(V(6), abs(x[i])), -1.f, -1.1511054f, -0.45920545f, -0.05250788f,
                              0.0070856023f, -0.00015830863f, -0.0001753515f, 3.6644462e-05f,
                              -2.5654174e-06f);
    settle(y[i]);
  }
  LB_UNROLL for (int i = 0; i < N; ++i) settle(y[i] = detail::reduced_exp2(y[i], exponents[i]));
  LB_UNROLL for (int i = 0; i < N; ++i) {
    const V tail = reinterpret<f32>(bits_of(y[i]) + (exponents[i] << 23));
    x[i] *= 0.5f + copysign(0.5f - tail, x[i]);
  }
}

// Finishes N vectors of a row, which starts at element `start` of the result.
template <int N, class Lanes>
LB_INLINE void finish(const Epilogue& steps, f32* out, i64 start, i64 column, Lanes lanes) {
  V x[N];
#define LB_EACH LB_UNROLL for (int i = 0; i < N; ++i)
  LB_EACH x[i] = load(out + start + column + i * kLanes, lanes);
  if (steps.scale) LB_EACH x[i] *= load(steps.scale + column + i * kLanes, lanes);
  if (steps.shift) LB_EACH x[i] += load(steps.shift + column + i * kLanes, lanes);
  if (steps.residual) LB_EACH x[i] += load(steps.residual + start + column + i * kLanes, lanes);
  if (steps.activation == Activation::kClamp) {  // A NaN passes, as the second operand.
    LB_EACH x[i] = detail::below(V(steps.high), detail::above(V(steps.low), x[i]));
  } else if (steps.activation == Activation::kGelu) {
    gelu(x);
  } else if (steps.activation == Activation::kSilu) {
    LB_EACH x[i] *= sigmoid(x[i]);
  }
  LB_EACH store(out + start + column + i * kLanes, x[i], lanes);
#undef LB_EACH
}

}  // namespace

void Epilogue::apply(f32* out, i64 width, Block block) const {
  if (is_empty()) return;
  constexpr int kTogether = 4 / V::kParts;
  const Epilogue steps = *this;  // a copy cannot alias the result
  const i64 end = block.column + block.columns;
  for (i64 start = block.row * width, left = block.rows; left > 0; --left, start += width) {
    i64 column = block.column;
    for (; column + kTogether * kLanes <= end; column += kTogether * kLanes)
      finish<kTogether>(steps, out, start, column, AllLanes{});
    for_lanes(column, end, [&](i64 at, auto lanes) LB_LAMBDA { finish<1>(steps, out, start, at, lanes); });
  }
}

}  // namespace lb
