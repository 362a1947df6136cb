#pragma once

#include "latebind/program/core.h"

namespace lb {

// Sets ranks[n] to how many distinct keys are less than keys[n], and *distinct to how many there are in all.
void dense_ranks(lb_host* host, i64* ranks, i64* distinct, const i64* keys, i64 count);

}  // namespace lb
