// Products with frozen float32 weights, by XNNPACK's fully connected operator.
#pragma once

#include "latebind/kernels/products/product_blocks.h"
#include "latebind/program/weight_cache.h"

// On x86 our own kernels measure faster. Elsewhere XNNPACK's are tuned to each core, and ours are not.
#ifndef LB_FLOATS_IN_XNNPACK
#ifdef __x86_64__
#define LB_FLOATS_IN_XNNPACK 0
#else
#define LB_FLOATS_IN_XNNPACK 1
#endif
#endif

namespace lb {

constexpr bool kFloatsInXnnpack = LB_FLOATS_IN_XNNPACK;

// Defined only if kFloatsInXnnpack.
void multiply_in_xnnpack(lb_host* host, gemm::Batch<f32> batch, WeightCache& cache, const Epilogue& epilogue);

}  // namespace lb
