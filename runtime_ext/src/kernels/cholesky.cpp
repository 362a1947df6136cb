#include "latebind/kernels/linalg/cholesky.h"

#include "latebind/kernels/linalg/batches.h"

#include <Eigen/Cholesky>

namespace lb {

template <class T>
void cholesky(lb_host* host, T* factor, i32* info, const T* a, i64 batch, i64 n) {
  if (batch * n != 0) memcpy(factor, a, batch * n * n * sizeof(T));
  const char* const name = sizeof(T) == 4 ? "spotrf_" : "dpotrf_";
  if (const auto potrf = linalg::find_lapack<const char*, int*, T*, int*, int*>(host, name, n, n)) {
    int order = int(n);
    for (i64 index = 0; index < batch; ++index) potrf("L", &order, factor + index * n * n, &order, info + index);
    return;
  }
  linalg::share_batch(host, batch, double(n) * n * n / 8, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      auto matrix = linalg::matrix_at(factor, index, n, n);
      // LLT itself does not say where it stopped, and does not stop at NaN.
      const i64 stopped = Eigen::internal::llt_inplace<T, Eigen::Lower>::blocked(matrix);
      i64 good = 0;
      while (good < n && good != stopped && matrix(good, good) > 0) ++good;
      info[index] = good == n ? 0 : i32(good + 1);
    }
  });
}

#define LB_INSTANTIATE(T) template void cholesky(lb_host*, T*, i32*, const T*, i64, i64);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
