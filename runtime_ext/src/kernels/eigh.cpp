#include "latebind/kernels/linalg/eigh.h"

#include "latebind/kernels/linalg/batches.h"

#include <Eigen/Eigenvalues>

namespace lb {
namespace {

bool solve_in_lapack(lb_host* host, f64* values, f64* vectors, i32* info, const f64* a, i64 batch, i64 n) {
  const auto syevd = linalg::find_lapack<const char*, const char*, int*, f64*, int*, f64*, f64*, int*, int*, int*, int*>(
      host, "dsyevd_", n, n);
  if (!syevd) return false;
  int order = int(n), floats = int(1 + 6 * n + 2 * n * n), integers = int(3 + 5 * n);
  const Scratch<f64> work(host, floats), copy(host, vectors ? 0 : n * n);
  const Scratch<int> indices(host, integers);
  for (i64 index = 0; index < batch; ++index) {
    f64* const matrix = vectors ? vectors + index * n * n : copy.get();
    memcpy(matrix, a + index * n * n, n * n * sizeof(f64));
    syevd(vectors ? "V" : "N", "L", &order, matrix, &order, values + index * n, work, &floats, indices, &integers,
          info + index);
  }
  return true;
}

}  // namespace

void eigh(lb_host* host, f64* values, f64* vectors, i32* info, const f64* a, i64 batch, i64 n) {
  if (solve_in_lapack(host, values, vectors, info, a, batch, n)) return;
  linalg::share_batch(host, batch, 20. * n * n * n, [&](i64 begin, i64 end) {
    Eigen::SelfAdjointEigenSolver<linalg::Dense<f64>> method;
    for (i64 index = begin; index < end; ++index) {
      info[index] = 0;
      if (n == 0) continue;
      method.compute(linalg::matrix_at(a, index, n, n), vectors ? Eigen::ComputeEigenvectors : Eigen::EigenvaluesOnly);
      info[index] = method.info() != Eigen::Success;
      linalg::matrix_at(values, index, n, 1) = method.eigenvalues();
      if (vectors) linalg::matrix_at(vectors, index, n, n) = method.eigenvectors();
    }
  });
}

}  // namespace lb
