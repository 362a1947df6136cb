// The types that the dense kernels are built for.
#pragma once

// A program that calls none in f64 is built with LB_NO_FLOAT64, which halves their time to compile.
#ifdef LB_NO_FLOAT64
#define LB_FOR_FLOATS(instantiate) instantiate(f32)
#else
#define LB_FOR_FLOATS(instantiate) instantiate(f32) instantiate(f64)
#endif
