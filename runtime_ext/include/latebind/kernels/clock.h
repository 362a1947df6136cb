// The clocks behind Python's time.time and time.monotonic.
#pragma once

#include <time.h>

#include "latebind/program/core.h"

namespace lb {

inline void read_clock(i64* nanoseconds, bool monotonic) {
  timespec now = {};
  clock_gettime(monotonic ? CLOCK_MONOTONIC : CLOCK_REALTIME, &now);
  *nanoseconds = i64(now.tv_sec) * 1000000000 + now.tv_nsec;
}

}  // namespace lb
