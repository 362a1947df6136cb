// The SIMD layer. Each function takes scalars or Vecs, and gives the same bits for both, a NaN's aside.
// Powers, fmod and the transcendental functions are in math.h.
#pragma once

#include "latebind/simd/arithmetic.h"
#include "latebind/simd/convert.h"
#include "latebind/simd/integer.h"
#include "latebind/simd/memory.h"
#include "latebind/simd/vec.h"
