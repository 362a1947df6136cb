// Chooses among XNNPACK, the host's BLAS and our own kernels, and shares a product among threads.
#include "latebind/kernels/products/matmul.h"

#include "latebind/kernels/products/matmul_xnnpack.h"

namespace lb {
namespace {

using gemm::Batch;

// From this size in every dimension our kernels gain nothing on the library that eager uses.
constexpr i64 kLeastForBlas = 512;

// Returns false, having done nothing, if there is no BLAS or it cannot take these strides.
template <class T>
bool multiply_in_blas(lb_host* host, const Batch<T>& batch) {
  struct Operand {
    char transposed;
    int stride;  // 0 if unusable
  };
  const auto describe = [](Matrix<T> x, i64 rows, i64 columns) -> Operand {
    if (greater(x.row_stride, x.column_stride) > INT32_MAX) return {};
    if (x.column_stride == 1 && x.row_stride >= columns) return {'N', int(x.row_stride)};
    if (x.row_stride == 1 && x.column_stride >= rows) return {'T', int(x.column_stride)};
    return {};
  };
  const gemm::Product<T>& p = batch.first;
  const Operand a = describe(p.a, p.m, p.k), b = describe(p.b, p.k, p.n);
  if (!a.stride || !b.stride || greater(p.m, greater(p.n, p.k)) > INT32_MAX || !host->find_symbol)
    return false;
  using Gemm = void (*)(const char*, const char*, const int*, const int*, const int*, const T*, const T*,
                        const int*, const T*, const int*, const T*, T*, const int*);
  const auto blas = reinterpret_cast<Gemm>(host->find_symbol(host, sizeof(T) == 4 ? "sgemm_" : "dgemm_"));
  if (!blas) return false;

  const int m = int(p.m), n = int(p.n), k = int(p.k);
  const T one = 1, keep = p.addend ? 1 : 0;
  for (i64 index = 0; index < batch.count; ++index) {
    const gemm::Product<T> each = batch[index];
    if (p.addend) copy_matrix<T>(each.out, n, {p.addend, 0, 1}, m, n);
    // BLAS is column-major, so it is given the transposed product.
    blas(&b.transposed, &a.transposed, &n, &m, &k, &one, each.b.data, &b.stride, each.a.data, &a.stride,
         &keep, each.out, &n);
  }
  return true;
}

// With few rows, a weight that no cache holds takes as long as reading it does. So a second copy gains nothing
// for one such as a language model's last layer, whose original is also its table of embeddings, unless that
// copy is half the size. One column is enough to guess that by.
template <class T>
bool is_better_unpacked(lb_host* host, const gemm::Product<T>& p) {
  constexpr i64 kMostRows = 6, kLeastBytes = 16 << 20;
  if (p.m > kMostRows || p.b.row_stride != 1 || p.n * p.k * i64(sizeof(T)) < kLeastBytes) return false;
  lb_shared_panels* const shared = shared_panels(host);
  const auto sample_fits = [&](gemm::Format format) { return gemm::fits(format, p.b.from(0, p.n / 2), p.k, 1); };
  return shared && shared->keeps_original(shared, p.b.data) && !sample_fits(gemm::Format::kBfloat16) &&
         !sample_fits(gemm::Format::kFloat16);
}

}  // namespace

template <class T>
void matmul(lb_host* host, View<T, 3> out, View<const T, 3> a, View<const T, 3> b, const T* bias,
            WeightCache* frozen, const Epilogue& epilogue) {
  const i64 count = out.size[0], m = out.size[1], n = out.size[2], k = a.size[2];
  if (count == 0 || m == 0 || n == 0) return;
  Batch<T> batch{{m, n, k, out.data, n, last_matrix(a), last_matrix(b), bias, 0}, count,
                 a.size[0] > 1 ? a.stride[0] : 0, b.size[0] > 1 ? b.stride[0] : 0};
  gemm::Product<T>& p = batch.first;
  if (count > 1 && batch.b_stride == 0 && (m == 1 || batch.a_stride == m * p.a.row_stride)) {
    if (m == 1) p.a.row_stride = batch.a_stride;
    p.m *= count, batch.count = 1;
  }

  // Our dot products serve a narrow result better than panels do, and they pack nothing.
  if (frozen && k > 0 && (kFloatsInXnnpack || n >= native::kWidth<T>)) {
    if constexpr (kFloatsInXnnpack && kSame<T, f32>)
      return multiply_in_xnnpack(host, batch, *frozen, epilogue);
    if (is_better_unpacked(host, p)) return multiply_in_threads(host, batch, epilogue);
    const auto packed = batch.pack_once(host, *frozen);
    return multiply_in_threads(host, batch, epilogue);
  }
  if (lesser(p.m, lesser(n, k)) >= kLeastForBlas && multiply_in_blas(host, batch))
    return epilogue.apply(host, out.data, count * m, n);
  if (n == 1 && !bias && epilogue.is_empty()) {  // the kernels prefer one row to one column
    batch = {{1, p.m, k, out.data, p.m, p.b.transposed(), p.a.transposed()}, batch.count, batch.b_stride,
             batch.a_stride};
  }
  multiply_in_threads(host, batch, epilogue);
}

#define LB_INSTANTIATE(T)                                                                                \
  template void matmul(lb_host*, View<T, 3>, View<const T, 3>, View<const T, 3>, const T*, WeightCache*, \
                       const Epilogue&);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
