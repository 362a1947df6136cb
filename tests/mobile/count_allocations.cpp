// Loads a .pte and prints how many heap allocations, on any thread, calls make once they have run before.
// Floats are uniform in [-1, 1), and each leading size is one of the shares of its maximum that follow the path.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

using namespace executorch::extension;

static std::atomic<long> allocations;

extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t),
    *__libc_memalign(size_t, size_t);
void* malloc(size_t size) noexcept { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) noexcept { return ++allocations, __libc_calloc(count, size); }
void* realloc(void* block, size_t size) noexcept { return ++allocations, __libc_realloc(block, size); }
void* memalign(size_t alignment, size_t size) noexcept { return ++allocations, __libc_memalign(alignment, size); }
void* aligned_alloc(size_t alignment, size_t size) noexcept { return memalign(alignment, size); }
int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  return (*block = memalign(alignment, size)) ? 0 : ENOMEM;
}
}

int main(int argc, char** argv) {
  Module module(argv[1]);
  auto loaded = module.method("forward");
  if (!loaded.ok()) return 1;
  executorch::runtime::Method& method = **loaded;

  std::vector<std::vector<TensorPtr>> calls(argc - 2);
  for (int call = 0; call < argc - 2; ++call) {
    for (size_t n = 0; n < method.inputs_size(); ++n) {
      const auto largest = method.method_meta().input_tensor_meta(n)->sizes();
      std::vector<int> sizes(largest.begin(), largest.end());
      sizes[0] = int(sizes[0] * atof(argv[call + 2]));
      const TensorPtr input = calls[call].emplace_back(empty(sizes));
      for (int k = 0; k < input->numel(); ++k) input->mutable_data_ptr<float>()[k] = drand48() * 2 - 1;
    }
  }
  for (const int rounds : {3, 10}) {
    allocations = 0;
    for (int round = 0; round < rounds; ++round) {
      for (const std::vector<TensorPtr>& inputs : calls) {
        for (size_t n = 0; n < inputs.size(); ++n)
          if (method.set_input(inputs[n], n) != executorch::runtime::Error::Ok) return 1;
        if (method.execute() != executorch::runtime::Error::Ok) return 1;
      }
    }
    printf("%ld\n", allocations.load());
  }
}
