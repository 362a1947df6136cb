// The dtypes and layouts of the tensors that cross a package's boundary.
#pragma once

#include "latebind/program/core.h"

namespace lb::package {

struct Dtype {
  const char* name;
  i64 size;
};

// By lb_dtype.
inline constexpr Dtype kDtypes[LB_OPAQUE] = {
    {"bool", 1},    {"uint8", 1},    {"int8", 1},    {"int16", 2},   {"int32", 4},     {"int64", 8},
    {"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8}, {"complex64", 8}, {"complex128", 16}};

// Negative if it overflows.
inline i64 byte_count(const lb_value& tensor) {
  i64 bytes = kDtypes[tensor.dtype].size;
  bool overflows = false;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.sizes[dim] == 0) return 0;
    overflows |= __builtin_mul_overflow(bytes, tensor.sizes[dim], &bytes);
  }
  return overflows ? -1 : bytes;
}

inline void set_contiguous_strides(lb_value& tensor) {
  i64 stride = 1;
  for (int dim = tensor.rank - 1; dim >= 0; --dim)
    tensor.strides[dim] = stride, stride *= greater(tensor.sizes[dim], 1);
}

inline bool is_contiguous(const lb_value& tensor) {
  i64 stride = 1;
  for (int dim = tensor.rank - 1; dim >= 0; stride *= tensor.sizes[dim--])
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] != stride) return byte_count(tensor) == 0;
  return true;
}

namespace detail {
template <i64 kSize>
void copy_from_dim(const lb_value& to, const lb_value& from, int dim, char* target, const char* source) {
  const i64 count = to.sizes[dim], to_step = to.strides[dim] * kSize, from_step = from.strides[dim] * kSize;
  if (dim + 1 < to.rank)
    for (i64 n = 0; n < count; ++n)
      copy_from_dim<kSize>(to, from, dim + 1, target + n * to_step, source + n * from_step);
  else if (to_step == kSize && from_step == kSize) memcpy(target, source, count * kSize);
  else for (i64 n = 0; n < count; ++n) memcpy(target + n * to_step, source + n * from_step, kSize);
}
}  // namespace detail

// Between tensors of one dtype and shape, with any strides and alignment.
inline void copy_elements(const lb_value& to, const lb_value& from) {
  using detail::copy_from_dim;
  const i64 bytes = byte_count(to);
  if (bytes == 0) return;
  if (is_contiguous(to) && is_contiguous(from)) return void(memcpy(to.data, from.data, bytes));
  constexpr decltype(&copy_from_dim<1>) kByLogSize[] = {copy_from_dim<1>, copy_from_dim<2>, copy_from_dim<4>,
                                                        copy_from_dim<8>, copy_from_dim<16>};
  kByLogSize[__builtin_ctzll(kDtypes[to.dtype].size)](to, from, 0, static_cast<char*>(to.data),
                                                      static_cast<const char*>(from.data));
}

// In memory that the host owns.
inline lb_value contiguous_copy(lb_host* host, const lb_value& tensor) {
  lb_value copy = tensor;
  set_contiguous_strides(copy);
  if (const lb_status status = host->allocate_tensor(host, &copy))
    fail(status, "cannot allocate %lld bytes", (long long)byte_count(copy));
  copy_elements(copy, tensor);
  return copy;
}

}  // namespace lb::package
