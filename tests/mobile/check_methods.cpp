// Calls the methods of `Listener` as an application would. Each failed check ends the program.
#undef NDEBUG
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cassert>
#include <future>

using namespace executorch::extension;

static float count(Module& module) {
  return *module.execute("count", ones({1, 2}))->at(0).toTensor().const_data_ptr<float>();
}

int main(int, char** argv) {
  Module first(argv[1]), second(argv[1], Module::LoadMode::Mmap);
  assert(first.execute("listen", ones({3, 2})).ok());
  assert(count(first) == 103 && count(second) == 0);
  assert(first.unload_method("listen") && count(first) == 103);

  Module remote(first.program());  // A Module serves one thread.
  assert(first.load_method("spin") == executorch::runtime::Error::Ok);
  auto spinning = std::async(std::launch::async, [&] { return first.execute("spin", ones({1, 2})).ok(); });
  while (spinning.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready)
    assert(remote.execute("cancel").ok());
  assert(!spinning.get() && count(first) == 103);

  assert(first.execute("reset").ok() && count(first) == 0);
}
