#include "latebind/kernels/linalg/triangular.h"

#include "latebind/kernels/linalg/batches.h"

namespace lb {

template <class T>
void solve_lower(lb_host* host, T* x, const T* a, const T* b, i64 batch, i64 n, i64 columns) {
  if (batch * n * columns == 0) return;
  memcpy(x, b, batch * n * columns * sizeof(T));
  using Text = const char*;
  const char* const name = sizeof(T) == 4 ? "strsm_" : "dtrsm_";
  const auto trsm =
      linalg::find_lapack<Text, Text, Text, Text, int*, int*, T*, const T*, int*, T*, int*>(host, name, n, columns);
  if (trsm) {
    int rows = int(n), sides = int(columns);
    T one = 1;
    for (i64 index = 0; index < batch; ++index)
      trsm("L", "L", "N", "N", &rows, &sides, &one, a + index * n * n, &rows, x + index * n * columns, &rows);
    return;
  }
  linalg::share_batch(host, batch, double(n) * n * columns / 4, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      auto sides = linalg::matrix_at(x, index, n, columns);
      linalg::matrix_at(a, index, n, n).template triangularView<Eigen::Lower>().solveInPlace(sides);
    }
  });
}

#define LB_INSTANTIATE(T) template void solve_lower(lb_host*, T*, const T*, const T*, i64, i64, i64);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
