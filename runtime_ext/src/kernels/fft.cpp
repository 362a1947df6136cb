// Reduces every transform to ones that run side by side in the lanes of a register: the rows themselves if
// they are many, else the columns of one row folded into a grid. A length with a large prime factor becomes a
// convolution of a smooth length, and a real row of even length a complex one of half the length.
#include "latebind/kernels/fft/fft.h"

#include "latebind/kernels/fft/fft_lanes.h"
#include "latebind/kernels/products/matrix.h"

namespace lb {
namespace fft {
namespace {

using native::kWidth;
using native::UpTo;

// A batch of complex transforms. Strides count T, and `out` may be `in`.
template <class T>
struct Job {
  T* out;
  i64 out_stride;
  const T* in;
  i64 in_stride, rows, n;
  bool inverse;  // computed as the conjugate of the forward transform of the conjugate
  f64 scale;
};

double work_of(i64 n) { return n * (64 - __builtin_clzll(n) + 4) / 2.; }

template <class Body>
void for_rows(lb_host* host, i64 rows, i64 n, const Body& body) {
  parallel_for(host, threads_for(host, double(rows) * n), rows, 1, [&](i64 begin, i64 end, int) {
    for (i64 row = begin; row < end; ++row) body(row);
  });
}

// N / 2 complex numbers as they lie in memory.
template <class T, int N>
struct Pairs {
  using Values = native::Vector<T, N>;
  static constexpr i64 kCount = N / 2;
  Values values;

  static LB_INLINE Pairs load(const T* row, i64 index) { return {native::load<T, N>(row + 2 * index)}; }
  LB_INLINE void store(T* row, i64 index) const { native::store<T, N>(row + 2 * index, values); }
  LB_INLINE Pairs conjugate(bool wanted = true) const {
    return {wanted ? values * signs(UpTo<N>{}) : values};
  }
  LB_INLINE Pairs reversed() const { return {native::swap_lanes<N - 2>(values, UpTo<N>{})}; }
  LB_INLINE Pairs operator+(Pairs b) const { return {values + b.values}; }
  LB_INLINE Pairs operator-(Pairs b) const { return {values - b.values}; }
  LB_INLINE Pairs operator*(Pairs b) const { return {product(b.values, UpTo<N>{})}; }

 private:
  template <int... I>
  static LB_INLINE Values signs(native::Indices<I...>) { return Values{T(I % 2 ? -1 : 1)...}; }

  template <int... I>
  LB_INLINE Values product(Values b, native::Indices<I...> lanes) const {
    const Values crossed = native::swap_lanes<1>(values, lanes) * native::shuffle<(I | 1)...>(b, b);
    return values * native::shuffle<(I & ~1)...>(b, b) - crossed * signs(lanes);
  }
};

template <class T>
void conjugate(ComplexLanes<T>* x, i64 n) {
  for (i64 i = 0; i < n; ++i) x[i].im = -x[i].im;
}

template <class T>
void finish(ComplexLanes<T>* x, i64 n, const Job<T>& job) {
  if (job.scale == 1 && !job.inverse) return;
  const T re = T(job.scale), im = job.inverse ? -re : re;
  for (i64 i = 0; i < n; ++i) x[i].re *= re, x[i].im *= im;
}

// Writes each lane of x[0, n) to a row.
template <class T>
void store_rows(T* rows, i64 stride, const ComplexLanes<T>* x, i64 n, i64 lanes) {
  copy_matrix<T>(rows, stride, {reinterpret_cast<const T*>(x), 1, kWidth<T>}, lanes, 2 * n);
}

// Reads `lanes` adjacent columns of a complex matrix with n rows.
template <class T, int... I>
void load_columns(ComplexLanes<T>* x, const T* columns, i64 stride, i64 n, i64 lanes, native::Indices<I...>) {
  const int low_count = int(lesser(kWidth<T>, 2 * lanes)), high_count = int(2 * lanes - low_count);
  for (i64 i = 0; i < n; ++i, columns += stride) {
    const auto low = native::load_first(columns, low_count);
    const auto high = native::load_first(columns + kWidth<T>, high_count);
    x[i] = {native::shuffle<2 * I...>(low, high), native::shuffle<2 * I + 1 ...>(low, high)};
  }
}

template <class T, int... I>
void store_columns(T* columns, i64 stride, const ComplexLanes<T>* x, i64 n, i64 lanes,
                   native::Indices<I...>) {
  constexpr int width = kWidth<T>;
  const int low_count = int(lesser(width, 2 * lanes)), high_count = int(2 * lanes - low_count);
  for (i64 i = 0; i < n; ++i, columns += stride) {
    const auto re = x[i].re, im = x[i].im;
    native::store_first<T>(columns, native::shuffle<(I / 2 + I % 2 * width)...>(re, im), low_count);
    native::store_first<T>(columns + width, native::shuffle<((width + I) / 2 + I % 2 * width)...>(re, im),
                           high_count);
  }
}

// Calls body(first, lanes, buffer, spare) for each register's worth of `count` transforms of length n.
template <class T, class Body>
void for_lane_groups(lb_host* host, i64 count, i64 n, const Body& body) {
  const i64 groups = ceil_div(count, kWidth<T>);
  const int threads = int(lesser(groups, threads_for(host, groups * kWidth<T> * work_of(n))));
  const Scratch<ComplexLanes<T>> buffers(host, threads * 2 * n);
  parallel_for(host, threads, count, kWidth<T>, [&](i64 begin, i64 end, int thread) {
    ComplexLanes<T>* own = buffers + thread * 2 * n;
    for (i64 first = begin; first < end; first += kWidth<T>)
      body(first, lesser(kWidth<T>, end - first), own, own + n);
  });
}

template <class T>
void transform_across_rows(lb_host* host, const Job<T>& job) {
  using C = ComplexLanes<T>;
  const i64 n = job.n;
  const LaneTransform<T> transform(n);
  for_lane_groups<T>(host, job.rows, n, [&](i64 row, i64 lanes, C* x, C* spare) {
    if (lanes < kWidth<T>) memset(x, 0, n * sizeof(C));
    copy_matrix<T>(reinterpret_cast<T*>(x), kWidth<T>, {job.in + row * job.in_stride, 1, job.in_stride},
                   2 * n, lanes);
    if (job.inverse) conjugate(x, n);
    x = transform.run(x, spare);
    finish(x, n, job);
    store_rows(job.out + row * job.out_stride, job.out_stride, x, n, lanes);
  });
}

// Folds each row into height x width: transforms the columns, applies factors, transposes, and does so again.
template <class T>
void transform_as_grid(lb_host* host, const Job<T>& job, i64 height) {
  using C = ComplexLanes<T>;
  constexpr int lane_count = kWidth<T>;
  const i64 n = job.n, width = n / height;
  const i64 padded_width = ceil_div(width, lane_count) * lane_count;
  const i64 padded_height = ceil_div(height, lane_count) * lane_count;
  const LaneTransform<T> down(height), across(width);
  const Table<T> factors(TableKind::kGridFactors, n, 2 * height * padded_width, [&](T* table) {
    for (i64 column = 0; column < padded_width; ++column) {
      for (i64 k = 0; k < height; ++k) {
        const Root root = root_of_unity(k * column, n);
        T* place = table + (column / lane_count * height + k) * 2 * lane_count + column % lane_count;
        place[0] = T(root.re), place[lane_count] = T(root.im);
      }
    }
  });

  const i64 batch = lesser(job.rows, greater(1, 65536 / n));  // rows that stay in cache between the steps
  const Scratch<T> transposed(host, batch * 2 * n);
  for (i64 start = 0; start < job.rows; start += batch) {
    const i64 rows = lesser(batch, job.rows - start);
    for_lane_groups<T>(host, rows * padded_width, height, [&](i64 first, i64, C* x, C* spare) {
      const i64 row = first / padded_width, column = first % padded_width;
      const i64 lanes = lesser(lane_count, width - column);
      const T* in = job.in + (start + row) * job.in_stride;
      load_columns(x, in + 2 * column, 2 * width, height, lanes, UpTo<lane_count>{});
      if (job.inverse) conjugate(x, height);
      x = down.run(x, spare);
      const C* own_factors = reinterpret_cast<const C*>(factors + 2 * column * height);
      for (i64 k = 1; k < height; ++k) x[k] = x[k] * own_factors[k];
      store_rows(transposed + 2 * (row * n + column * height), 2 * height, x, height, lanes);
    });
    for_lane_groups<T>(host, rows * padded_height, width, [&](i64 first, i64, C* x, C* spare) {
      const i64 row = first / padded_height, column = first % padded_height;
      const i64 lanes = lesser(lane_count, height - column);
      load_columns<T>(x, transposed + 2 * (row * n + column), 2 * height, width, lanes, UpTo<lane_count>{});
      x = across.run(x, spare);
      finish(x, width, job);
      T* out = job.out + (start + row) * job.out_stride;
      store_columns(out + 2 * column, 2 * height, x, width, lanes, UpTo<lane_count>{});
    });
  }
}

template <class T>
void transform_smooth(lb_host* host, const Job<T>& job) {
  const bool fills_lanes = job.n <= 4096 && 8 * job.rows > 5 * kWidth<T>;
  i64 height = fills_lanes || job.n < 128 ? 1 : i64(__builtin_sqrt(f64(job.n)));
  while (job.n % height) --height;
  if (height < 4) transform_across_rows(host, job);
  else transform_as_grid(host, job, height);
}

// to = a * b, with a or the product conjugated on request.
template <class T>
void multiply_rows(T* to, const T* a, const T* b, i64 n, bool conjugate_a, bool conjugate_product) {
  i64 i = 0;
  const auto advance = [&](auto pairs) LB_LAMBDA {
    using P = decltype(pairs);
    for (; i + P::kCount <= n; i += P::kCount)
      (P::load(a, i).conjugate(conjugate_a) * P::load(b, i)).conjugate(conjugate_product).store(to, i);
  };
  advance(Pairs<T, kWidth<T>>{});
  advance(Pairs<T, 2>{});
}

// Bluestein's algorithm: j k = (j^2 + k^2 - (k - j)^2) / 2 makes the transform a convolution with a chirp.
template <class T>
void transform_by_convolution(lb_host* host, const Job<T>& job) {
  const i64 n = job.n, eighth = (i64(1) << (64 - __builtin_clzll(2 * n - 2))) / 8;
  const i64 size = 5 * eighth >= 2 * n - 1 ? 5 * eighth : 6 * eighth >= 2 * n - 1 ? 6 * eighth : 8 * eighth;
  // The table holds the chirp, and then the spectrum of the filter.
  const Table<T> chirp(TableKind::kChirp, n, 2 * (n + size), [&](T* table) {
    T* filter = table + 2 * n;
    memset(filter, 0, 2 * size * sizeof(T));
    for (i64 k = 0, square = 0; k < n; square = (square + 2 * k + 1) % (2 * n), ++k) {
      const Root root = root_of_unity(square, 2 * n);
      const i64 mirror = (size - k) % size;
      table[2 * k] = filter[2 * k] = filter[2 * mirror] = T(root.re);
      table[2 * k + 1] = T(root.im), filter[2 * k + 1] = filter[2 * mirror + 1] = T(-root.im);
    }
    transform_smooth<T>(host, {filter, 0, filter, 0, 1, size, false, 1. / size});
  });

  const i64 batch = lesser(job.rows, greater(1, (i64(1) << 18) / size));
  const Scratch<T> padded(host, batch * 2 * size);
  const auto line = [&](i64 row) { return padded + row * 2 * size; };
  for (i64 start = 0; start < job.rows; start += batch) {
    const i64 rows = lesser(batch, job.rows - start);
    for_rows(host, rows, size, [&](i64 row) {
      multiply_rows<T>(line(row), job.in + (start + row) * job.in_stride, chirp, n, job.inverse, false);
      memset(line(row) + 2 * n, 0, 2 * (size - n) * sizeof(T));
    });
    transform_smooth<T>(host, {padded, 2 * size, padded, 2 * size, rows, size, false, 1});
    for_rows(host, rows, size, [&](i64 row) {
      multiply_rows<T>(line(row), line(row), chirp + 2 * n, size, false, false);
    });
    transform_smooth<T>(host, {padded, 2 * size, padded, 2 * size, rows, size, true, job.scale});
    for_rows(host, rows, n, [&](i64 row) {
      multiply_rows<T>(job.out + (start + row) * job.out_stride, line(row), chirp, n, false, job.inverse);
    });
  }
}

template <class T>
void transform(lb_host* host, const Job<T>& job) {
  if (is_smooth(job.n)) transform_smooth(host, job);
  else transform_by_convolution(host, job);
}

// Converts between twice the spectrum of 2 * half reals and that of the same memory read as `half` complex
// numbers. The formula is its own inverse, but for conjugating the factors.
template <class T>
class RealSplitter {
 public:
  explicit RealSplitter(i64 half)
      : half_(half), factors_(TableKind::kRealFactors, half, half + 2, [half](T* table) {
          for (i64 k = 0; k <= half / 2; ++k) {
            const Root root = root_of_unity(k, 2 * half);
            table[2 * k] = T(root.im), table[2 * k + 1] = T(-root.re);
          }
        }) {}

  // Leaves bins 0 and `half` to the caller. `to` may be `from`.
  void convert(T* to, const T* from, bool inverse) const {
    const i64 half = half_;
    const T* factors = factors_;
    i64 k = 1;
    const auto advance = [&](auto pairs) LB_LAMBDA {
      using P = decltype(pairs);
      for (; 2 * (k + P::kCount - 1) <= half; k += P::kCount) {
        const i64 mirror = half - k - (P::kCount - 1);
        const P a = P::load(from, k), b = P::load(from, mirror).reversed().conjugate();
        const P even = a + b, odd = (a - b) * P::load(factors, k).conjugate(inverse);
        (even + odd).store(to, k);
        (even - odd).conjugate().reversed().store(to, mirror);
      }
    };
    advance(Pairs<T, kWidth<T>>{});
    advance(Pairs<T, 2>{});
  }

 private:
  i64 half_;
  Table<T> factors_;
};

// Whether there is anything to compute.
bool check_sizes(i64 rows, i64 n) {
  if (n < 1) fail(LB_RUNTIME_ERROR, "Invalid number of data points (%lld) specified", (long long)n);
  return rows > 0;
}

// A real row of odd length is transformed as a complex one, which fill(row, values) writes and
// take(row, values) reads back.
template <class T, class Fill, class Take>
void transform_odd(lb_host* host, i64 rows, i64 n, bool inverse, f64 scale, Fill fill, Take take) {
  const Scratch<T> whole(host, rows * 2 * n);
  for_rows(host, rows, n, [&](i64 row) { fill(row, whole + row * 2 * n); });
  transform<T>(host, {whole, 2 * n, whole, 2 * n, rows, n, inverse, scale});
  for_rows(host, rows, n, [&](i64 row) { take(row, whole + row * 2 * n); });
}

}  // namespace
}  // namespace fft

template <class T>
void fft_complex(lb_host* host, T* out, const T* in, i64 rows, i64 n, bool inverse, f64 scale) {
  if (fft::check_sizes(rows, n)) fft::transform<T>(host, {out, 2 * n, in, 2 * n, rows, n, inverse, scale});
}

template <class T>
void fft_real_forward(lb_host* host, T* out, const T* in, i64 rows, i64 n, f64 scale) {
  if (!fft::check_sizes(rows, n)) return;
  const i64 half = n / 2, stride = 2 * (half + 1);
  if (n % 2) {
    return fft::transform_odd<T>(host, rows, n, false, scale, [&](i64 row, T* values) {
      for (i64 i = 0; i < n; ++i) values[2 * i] = in[row * n + i], values[2 * i + 1] = 0;
    }, [&](i64 row, const T* bins) {
      memcpy(out + row * stride, bins, stride * sizeof(T));
      out[row * stride + 1] = 0;
    });
  }
  fft::transform<T>(host, {out, stride, in, n, rows, half, false, scale / 2});
  const fft::RealSplitter<T> splitter(half);
  fft::for_rows(host, rows, n, [&](i64 row) {
    T* bins = out + row * stride;
    const T evens = 2 * bins[0], odds = 2 * bins[1];
    splitter.convert(bins, bins, false);
    bins[0] = evens + odds, bins[n] = evens - odds, bins[1] = bins[n + 1] = 0;
  });
}

template <class T>
void fft_real_inverse(lb_host* host, T* out, const T* in, i64 rows, i64 n, f64 scale) {
  if (!fft::check_sizes(rows, n)) return;
  const i64 half = n / 2, stride = 2 * (half + 1);
  if (n % 2) {
    return fft::transform_odd<T>(host, rows, n, true, scale, [&](i64 row, T* bins) {
      memcpy(bins, in + row * stride, stride * sizeof(T));
      bins[1] = 0;
      for (i64 k = 1; k <= half; ++k)
        bins[2 * (n - k)] = bins[2 * k], bins[2 * (n - k) + 1] = -bins[2 * k + 1];
    }, [&](i64 row, const T* values) {
      for (i64 i = 0; i < n; ++i) out[row * n + i] = values[2 * i];
    });
  }
  const fft::RealSplitter<T> splitter(half);
  fft::for_rows(host, rows, n, [&](i64 row) {
    const T* bins = in + row * stride;
    splitter.convert(out + row * n, bins, true);
    out[row * n] = bins[0] + bins[n], out[row * n + 1] = bins[0] - bins[n];
  });
  fft::transform<T>(host, {out, n, out, n, rows, half, true, scale});
}

#define LB_INSTANTIATE(T)                                                 \
  template void fft_complex(lb_host*, T*, const T*, i64, i64, bool, f64); \
  template void fft_real_forward(lb_host*, T*, const T*, i64, i64, f64);  \
  template void fft_real_inverse(lb_host*, T*, const T*, i64, i64, f64);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
