// What the linear algebra kernels share. Each takes a batch of contiguous, column-major matrices.
#pragma once

#define EIGEN_DONT_PARALLELIZE
#define EIGEN_MPL2_ONLY
#define EIGEN_NO_DEBUG
#define EIGEN_NO_IO
#ifndef __clang__  // GCC 12 warns of its own AVX-512 headers.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <Eigen/Core>

#include "latebind/kernels/floats.h"
#include "latebind/program/core.h"

namespace lb::linalg {

template <class T>
using Dense = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic>;

template <class T>
auto matrix_at(T* batch, i64 index, i64 rows, i64 columns) {
  using Plain = Dense<std::remove_const_t<T>>;
  using Held = std::conditional_t<std::is_const_v<T>, const Plain, Plain>;
  return Eigen::Map<Held>(batch + index * rows * columns, rows, columns);
}

// Calls body(begin, end) on shares of the batch. `work` is that of one matrix.
template <class Body>
void share_batch(lb_host* host, i64 count, double work, const Body& body) {
  parallel_for(host, threads_for(host, count * (work + 200)), count, 1, [&](i64 begin, i64 end, int) {
    try {
      body(begin, end);
    } catch (const std::bad_alloc&) {
      fail(LB_OUT_OF_MEMORY, "cannot allocate the workspace of a matrix factorisation");
    }
  });
}

// The host's LAPACK function, if it has one and the matrix is large enough to gain from that one's threads.
template <class... Arguments>
auto find_lapack(lb_host* host, const char* name, i64 rows, i64 columns) {
  constexpr i64 kLeast = 64;
  const bool suits = lesser(rows, columns) >= kLeast && rows * columns < INT32_MAX / 8 && host->find_symbol;
  return reinterpret_cast<void (*)(Arguments...)>(suits ? host->find_symbol(host, name) : nullptr);
}

}  // namespace lb::linalg
