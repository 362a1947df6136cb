#include "latebind/kernels/linalg/svd.h"

#include "latebind/kernels/linalg/batches.h"

#include <Eigen/SVD>

namespace lb {
namespace {

using linalg::matrix_at;

struct Problem {
  f64 *values, *u, *v;
  i32* info;
  const f64* a;
  i64 rows, columns;
  bool full;
  i64 count = lesser(rows, columns), u_columns = full ? rows : count, v_columns = full ? columns : count;

  // Fills in the results for a matrix that no method takes, and returns whether this is one.
  bool settles(i64 index) const {
    const auto matrix = matrix_at(a, index, rows, columns);
    info[index] = matrix.hasNaN();
    if (count && matrix.allFinite()) return false;
    matrix_at(values, index, count, 1).setConstant(NAN);
    if (!u) return true;
    matrix_at(u, index, rows, u_columns).setIdentity() *= count ? NAN : 1;
    matrix_at(v, index, columns, v_columns).setIdentity() *= count ? NAN : 1;
    return true;
  }

  template <class Method>
  void solve(i64 begin, i64 end) const {
    const bool is_square = full || rows == columns;
    const int vectors = is_square ? Eigen::ComputeFullU | Eigen::ComputeFullV : Eigen::ComputeThinU | Eigen::ComputeThinV;
    Method method;
    typename Method::MatrixType matrix;
    for (i64 index = begin; index < end; ++index) {
      if (settles(index)) continue;
      matrix = matrix_at(a, index, rows, columns);
      matrix_at(values, index, count, 1) = method.compute(matrix, u ? vectors : 0).singularValues();
      if (!u) continue;
      matrix_at(u, index, rows, u_columns) = method.matrixU();
      matrix_at(v, index, columns, v_columns) = method.matrixV();
    }
  }

  bool solve_in_lapack(lb_host* host, i64 batch) const {
    const auto gesdd =
        linalg::find_lapack<const char*, int*, int*, f64*, int*, f64*, f64*, int*, f64*, int*, f64*, int*, int*, int*>(
            host, "dgesdd_", rows, columns);
    if (!gesdd) return false;
    int m = int(rows), n = int(columns), v_rows = int(v_columns), room = -1, status;
    const Scratch<f64> copy(host, rows * columns), transposed(host, u ? v_columns * columns : 0);
    const Scratch<int> indices(host, 8 * count);
    const auto run = [&](i64 index, f64* work) {
      f64* const own_u = u ? u + index * rows * u_columns : nullptr;
      gesdd(!u ? "N" : full ? "A" : "S", &m, &n, copy, &m, values + index * count, own_u, &m, transposed, &v_rows,
            work, &room, indices, &status);
    };
    f64 wanted;
    run(0, &wanted);
    const Scratch<f64> work(host, room = int(wanted));
    for (i64 index = 0; index < batch; ++index) {
      if (settles(index)) continue;
      memcpy(copy, a + index * rows * columns, rows * columns * sizeof(f64));
      run(index, work);
      info[index] = status != 0;
      if (u) matrix_at(v, index, columns, v_columns) = matrix_at(transposed.get(), 0, v_columns, columns).transpose();
    }
    return true;
  }
};

}  // namespace

void svd(lb_host* host, f64* values, f64* u, f64* v, i32* info, const f64* a, i64 batch, i64 rows, i64 columns,
         bool full) {
  const Problem p{values, u, v, info, a, rows, columns, full};
  if (p.solve_in_lapack(host, batch)) return;
  linalg::share_batch(host, batch, 30. * rows * columns * p.count, [&](i64 begin, i64 end) {
    // Geometry has many small matrices, whose loops unroll at a fixed size.
    if (rows == 3 && columns == 3) p.solve<Eigen::JacobiSVD<Eigen::Matrix3d>>(begin, end);
    else if (columns < 16) p.solve<Eigen::JacobiSVD<linalg::Dense<f64>>>(begin, end);
    else p.solve<Eigen::BDCSVD<linalg::Dense<f64>>>(begin, end);
  });
}

}  // namespace lb
