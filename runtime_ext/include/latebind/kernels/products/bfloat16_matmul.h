// Batched matrix multiplication of bfloat16 operands.
#pragma once

#include "latebind/kernels/epilogue.h"

namespace lb {

// As `matmul`. The sums, the bias and the result are f32.
void bfloat16_matmul(lb_host* host, View<f32, 3> out, View<const bf16, 3> a, View<const bf16, 3> b,
                     const f32* bias, const Epilogue& epilogue = {});

}  // namespace lb
