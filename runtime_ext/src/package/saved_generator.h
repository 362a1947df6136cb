// PyTorch's generator as checkpoints hold it, and as a program takes it.
#pragma once

#include "latebind/abi.h"

namespace lb::package {

// What `torch.get_rng_state()` returns.
struct SavedGenerator {
  uint64_t seed;
  int32_t left, is_seeded;  // `left` is one more than the words not yet drawn
  uint64_t next, words[LB_GENERATOR_WORDS];
  double unused, spare_normal, also_unused;
  int32_t has_spare_normal;
  alignas(8) float spare_float_normal;
  bool has_spare_float_normal;
};

inline lb_generator unpacked(const SavedGenerator& saved) {
  lb_generator generator{{}, LB_GENERATOR_WORDS + 1 - saved.left, saved.has_spare_normal, saved.spare_normal};
  for (int n = 0; n < LB_GENERATOR_WORDS; ++n) generator.words[n] = uint32_t(saved.words[n]);
  return generator;
}

inline void pack(const lb_generator& generator, SavedGenerator& saved) {
  for (int n = 0; n < LB_GENERATOR_WORDS; ++n) saved.words[n] = generator.words[n];
  saved.left = LB_GENERATOR_WORDS + 1 - generator.used, saved.next = generator.used;
  saved.has_spare_normal = generator.has_spare_normal, saved.spare_normal = generator.spare_normal;
}

}  // namespace lb::package
