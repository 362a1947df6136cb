#include "latebind/kernels/nms.h"

#include "latebind/simd/simd.h"

namespace lb {
namespace {

// One box, or a vector of them.
template <class V>
struct Box {
  V x1, y1, x2, y2, area;
};

// The boxes kept so far, as a column for each field.
template <class T>
class KeptBoxes {
 public:
  KeptBoxes(lb_host* host, i64 capacity) : pitch_(capacity), fields_(host, 5 * capacity) {}

  i64 count() const { return count_; }

  void add(const Box<T>& box) {
    T* at = fields_ + count_++;
    at[0] = box.x1, at[pitch_] = box.y1, at[2 * pitch_] = box.x2, at[3 * pitch_] = box.y2;
    at[4 * pitch_] = box.area;
  }

  // Whether any kept box from `first` on overlaps `box` by more than the threshold.
  bool suppress(const Box<T>& box, i64 first, T threshold) const {
    i64 i = first;
    for (; i + kLanes <= count_; i += kLanes)
      if (overlaps(box, i, AllLanes{}, threshold)) return true;
    return i < count_ && overlaps(box, i, first_lanes(count_ - i), threshold);
  }

 private:
  // Operands are in torchvision's order, which decides what a NaN does.
  template <class Lanes>
  LB_INLINE bool overlaps(const Box<T>& box, i64 i, Lanes lanes, T threshold) const {
    using V = Vec<T>;
    using detail::above, detail::below;
    const auto field = [&](int number) LB_LAMBDA { return load(fields_.get() + number * pitch_ + i, lanes); };
    const V width = above(below(V(box.x2), field(2)) - above(V(box.x1), field(0)), 0);
    const V height = above(below(V(box.y2), field(3)) - above(V(box.y1), field(1)), 0);
    const V shared = width * height;
    if (threshold >= 0 && !any(shared > T(0))) return false;  // spares the division
    return any(lanes & (shared / (field(4) + box.area - shared) > threshold));
  }

  i64 pitch_, count_ = 0;
  Scratch<T> fields_;
};

// The greatest T that is not above x: a T exceeds it exactly when it exceeds x.
template <class T>
T round_down(f64 x) {
  if constexpr (kSame<T, f32>) return f32(x) > x ? __builtin_nextafterf(f32(x), -__builtin_inff()) : f32(x);
  else return x;
}

}  // namespace

template <class T>
void suppress(lb_host* host, View<const T, 2> boxes, f64 threshold, bool* keep) {
  const auto box = [&](i64 i) {
    const T* at = boxes.data + i * boxes.stride[0];
    const T x1 = at[0], y1 = at[boxes.stride[1]], x2 = at[2 * boxes.stride[1]], y2 = at[3 * boxes.stride[1]];
    return Box<T>{x1, y1, x2, y2, (x2 - x1) * (y2 - y1)};
  };
  const i64 count = boxes.size[0];
  const T limit = round_down<T>(threshold);
  KeptBoxes<T> kept(host, count);

  // Threads test a block against the earlier blocks' survivors. Only the tests within it have an order.
  constexpr i64 kBlock = 256;
  for (i64 start = 0; start < count; start += kBlock) {
    const i64 size = lesser(kBlock, count - start), earlier = kept.count();
    parallel_for(host, threads_for(host, double(size) * earlier), size, 1, [&](i64 begin, i64 end, int) {
      for (i64 i = start + begin; i < start + end; ++i) keep[i] = !kept.suppress(box(i), 0, limit);
    });
    for (i64 i = start; i < start + size; ++i) {
      keep[i] = keep[i] && !kept.suppress(box(i), earlier, limit);
      if (keep[i]) kept.add(box(i));
    }
  }
}

template void suppress(lb_host*, View<const f32, 2>, f64, bool*);
template void suppress(lb_host*, View<const f64, 2>, f64, bool*);

}  // namespace lb
