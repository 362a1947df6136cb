#include "latebind/kernels/linalg/qr.h"

#include "latebind/kernels/linalg/batches.h"

#include <Eigen/QR>

namespace lb {

void qr(lb_host* host, f64* q, f64* r, const f64* a, i64 batch, i64 rows, i64 columns, i64 q_columns) {
  linalg::share_batch(host, batch, double(rows) * columns * lesser(rows, columns), [&](i64 begin, i64 end) {
    Eigen::HouseholderQR<linalg::Dense<f64>> method;
    linalg::Dense<f64> basis;
    for (i64 index = begin; index < end; ++index) {
      basis.setIdentity(rows, q_columns);
      if (rows && columns) {
        linalg::matrix_at(r, index, rows, columns) = method.compute(linalg::matrix_at(a, index, rows, columns)).matrixQR();
        if (q_columns) basis.applyOnTheLeft(method.householderQ());
      }
      linalg::matrix_at(q, index, rows, q_columns) = basis;
    }
  });
}

}  // namespace lb
