// Tells a host when it is time to look for an interrupt, which costs far more than a step of a loop.
#pragma once

#include <stdint.h>
#include <time.h>

namespace lb {

class PollTimer {
 public:
  // True about ten times a second, and never in a call that is shorter than that.
  bool is_due() {
    timespec time;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    const int64_t now = int64_t(time.tv_sec) * 1000 + time.tv_nsec / 1000000;
    if (now < next_) return false;
    const bool has_started = next_ != 0;
    next_ = now + kMilliseconds;
    return has_started;
  }

 private:
  static constexpr int64_t kMilliseconds = 100;
  int64_t next_ = 0;
};

}  // namespace lb
