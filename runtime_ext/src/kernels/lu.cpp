#include "latebind/kernels/linalg/lu.h"

#include "latebind/kernels/linalg/batches.h"

#include <Eigen/LU>

namespace lb {

template <class T>
void lu_factor(lb_host* host, T* lu, i32* pivots, i32* info, const T* a, i64 batch, i64 rows, i64 columns) {
  const i64 count = lesser(rows, columns), size = rows * columns;
  if (batch && size) memcpy(lu, a, batch * size * sizeof(T));
  const char* const name = sizeof(T) == 4 ? "sgetrf_" : "dgetrf_";
  if (const auto getrf = linalg::find_lapack<int*, int*, T*, int*, int*, int*>(host, name, rows, columns)) {
    int m = int(rows), n = int(columns);
    for (i64 index = 0; index < batch; ++index) getrf(&m, &n, lu + index * size, &m, pivots + index * count, info + index);
    return;
  }
  linalg::share_batch(host, batch, double(size) * count / 4, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      // PartialPivLU itself takes only square matrices, and hides the exchanges.
      using Method = Eigen::internal::partial_lu_impl<T, Eigen::ColMajor, i32>;
      i32 exchanges, *const own = pivots + index * count;
      const auto zero = count ? Method::blocked_lu(rows, columns, lu + index * size, rows, own, exchanges) : -1;
      info[index] = i32(zero + 1);
      for (i64 row = 0; row < count; ++row) ++own[row];
    }
  });
}

#define LB_INSTANTIATE(T) template void lu_factor(lb_host*, T*, i32*, i32*, const T*, i64, i64, i64);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
