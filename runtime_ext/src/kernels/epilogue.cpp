#include "latebind/epilogue.h"

#include "latebind/loops.h"
#include "latebind/math.h"

namespace lb {
namespace {

using V = Vec<f32>;

// x times the normal distribution at x, whose tail is 2 to a polynomial. That is within 1e-7 of it, which is
// all that 1 + erf keeps, for half the operations.
LB_INLINE V gelu(V x) {
  const V log2_tail = detail::polynomial(detail::below(V(6), abs(x)), -1.f, -1.1511054f, -0.45920545f,
                                         -0.05250788f, 0.0070856023f, -0.00015830863f, -0.0001753515f,
                                         3.6644462e-05f, -2.5654174e-06f);
  Vec<i32> n;
  const V fraction = detail::reduced_exp2(log2_tail, n);
  const V above_half = 0.5f - reinterpret<f32>(bits_of(fraction) + (n << 23));
  return x * (0.5f + copysign(above_half, x));
}

template <class Activate>
void finish(const Epilogue& epilogue, f32* out, i64 width, Block block, Activate activate) {
  const f32 *scale = epilogue.scale, *shift = epilogue.shift, *residual = epilogue.residual;
  for (i64 start = block.row * width, left = block.rows; left > 0; --left, start += width) {
    for_lanes(block.column, block.column + block.columns, [&](i64 column, auto lanes) LB_LAMBDA {
      V x = load(out + start + column, lanes);
      if (scale) x *= load(scale + column, lanes);
      if (shift) x += load(shift + column, lanes);
      if (residual) x += load(residual + start + column, lanes);
      store(out + start + column, activate(x), lanes);
    });
  }
}

}  // namespace

void Epilogue::apply(f32* out, i64 width, Block block) const {
  if (is_empty()) return;
  const auto with = [&](auto activate) { finish(*this, out, width, block, activate); };
  switch (activation) {
    case Activation::kNone: return with([](V x) LB_LAMBDA { return x; });
    case Activation::kGelu: return with([](V x) LB_LAMBDA { return gelu(x); });
    case Activation::kSilu: return with([](V x) LB_LAMBDA { return x * sigmoid(x); });
    case Activation::kClamp:  // A NaN passes, as the second operand.
      return with([low = V(low), high = V(high)](V x) LB_LAMBDA {
        return detail::below(high, detail::above(low, x));
      });
  }
}

}  // namespace lb
