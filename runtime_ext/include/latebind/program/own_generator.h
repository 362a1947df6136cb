// The random numbers of a program that does not run beside PyTorch.
#pragma once

#include "latebind/abi.h"
#include "latebind/program/lock.h"

namespace lb {

class OwnGenerator {
 public:
  OwnGenerator() { reset(); }

  // To the state that PyTorch's has after `torch.manual_seed(0)`.
  void reset() {
    const Lock lock(mutex_);
    state_ = {{}, LB_GENERATOR_WORDS, 0, 0};
    for (uint32_t n = 1; n < LB_GENERATOR_WORDS; ++n)
      state_.words[n] = 1812433253 * (state_.words[n - 1] ^ state_.words[n - 1] >> 30) + n;
  }

  lb_status lend(void (*draw)(lb_generator*, const void*), const void* closure) {
    const Lock lock(mutex_);
    draw(&state_, closure);
    return LB_OK;
  }

 private:
  Mutex mutex_;
  lb_generator state_;
};

}  // namespace lb
