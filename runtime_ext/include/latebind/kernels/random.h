// Random numbers. Each function takes from the generator what PyTorch's CPU kernel would, in its order.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// In [0, 1). T is f32 or f64.
template <class T>
void draw_uniform(lb_host* host, T* values, i64 count);

// Of mean 0 and variance 1. PyTorch has one method for a contiguous tensor, and another for the rest.
template <class T>
void draw_normal(lb_host* host, T* values, i64 count, bool is_contiguous);

void draw_bernoulli(lb_host* host, bool* values, i64 count, f64 probability);

// In [low, high), which is not empty.
void draw_integers(lb_host* host, i64* values, i64 count, i64 low, i64 high);

void draw_permutation(lb_host* host, i64* values, i64 count);

}  // namespace lb
