// Damages a payload in seeded ways, repairs its checksum, and gives it to the package reader and the delegate.
// The model takes a float vector of up to 16 elements, and returns one.
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>

#include <fstream>
#include <iterator>
#include <random>

#include "executorch/payload.h"
#include "package/weights.h"

namespace et = executorch::runtime;
using namespace lb::package;

static std::mt19937 generator(0);
static size_t below(size_t count) { return generator() % count; }

static void damage_text(std::string& text) {
  static const char* const kTokens[] = {"0",    "-1", "1",  "3",  "64", "4096", "2147483647", "9223372036854775807",
                                        "-9223372036854775808", "null", "true", "[]", "{}", "\"\\u", "[[[[", "1e9"};
  const size_t at = below(text.size()), number = text.find_first_of("0123456789", at);
  const char* token = kTokens[below(std::size(kTokens))];
  switch (below(8)) {
    case 0: text[at] = char(generator()); break;
    case 1: text.erase(at + 1, below(40)); break;
    case 2: text.insert(at, text.substr(below(text.size()), below(200))); break;
    case 3: text.insert(at, token); break;
    default:
      if (number != text.npos) text.replace(number, text.find_first_not_of("0123456789", number) - number, token);
  }
}

static std::string damaged(const std::string& original) {
  const auto aligned = [](size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; };
  Header header;
  memcpy(&header, original.data(), sizeof header);
  std::string text = original.substr(sizeof header, header.manifest_size);
  const std::string blobs = original.substr(aligned(sizeof header + header.manifest_size));
  for (size_t count = below(3); count; --count) damage_text(text);

  std::string file = std::string(sizeof header, 0) + text;
  file.resize(aligned(file.size()));
  file += blobs;
  if (!below(6)) file.resize(std::max(sizeof header, file.size() - below(blobs.size() + 200)));
  header.file_size = file.size(), header.manifest_size = below(20) ? text.size() : -below(100) >> below(64);
  memcpy(file.data(), &header, sizeof header);
  header.checksum = crc32(file.data() + 16, file.size() - 16);
  memcpy(file.data(), &header, sizeof header);
  return below(50) ? file : file.substr(0, below(40));
}

static bool package_reader_accepts(const char* data, size_t size) try {
  const lb::delegate::Payload payload(data, size);
  const Signature signature(payload.file["signature"]);
  std::vector<InitialState> state;
  read_weights(payload.file["weights"], signature, payload.file, state);
  for (const Json& weight : payload.file["weights"].items()) {
    const Blob blob = payload.file.blob(weight["data"]);
    crc32(blob.data, blob.size + LB_SCRATCH_PADDING);
  }
  std::vector<lb_value> given(signature.inputs.size(), lb_value{&generator, nullptr, 0, LB_FLOAT32, 1});
  for (lb_value& value : given) value.sizes[0] = below(20), value.strides[0] = 1;
  signature.check(given.data());
  return true;
} catch (const lb::Error&) {
  return false;
}

static bool delegate_runs(const char* data, size_t size) {
  et::BackendInterface& backend = *et::get_backend_class("LatebindBackend");
  et::BackendInitContext loading(nullptr);
  et::FreeableBuffer payload(data, size, nullptr);
  const auto handle = backend.init(loading, &payload, {});
  if (!handle.ok()) return false;
  const auto input = executorch::extension::ones({int(below(20))});
  const auto output = executorch::extension::ones({int(below(20))});
  et::EValue values[] = {*input, *output}, *arguments[] = {values, values + 1};
  et::BackendExecutionContext running;
  bool ran = true;
  for (int call = 0; call < 2; ++call) ran &= backend.execute(running, *handle, arguments) == et::Error::Ok;
  backend.destroy(*handle);
  return ran;
}

// Blocks in use never overlap, whether they lie in the region or beyond it.
static void exercise_arena() {
  lb::delegate::Arena arena;
  for (size_t call = 1; call < 40; ++call) {
    std::vector<std::string_view> blocks;
    for (int step = 0; step < 200; ++step) {
      const size_t size = below(call * 100) + 1, chosen = below(blocks.size() + 1);
      blocks.emplace_back(static_cast<char*>(memset(arena.allocate(size), step, size)), size);
      if (blocks[chosen].find_first_not_of(blocks[chosen][0]) != std::string_view::npos) abort();
      if (below(3)) arena.release(const_cast<char*>(blocks[chosen].data())), blocks.erase(blocks.begin() + chosen);
    }
    arena.end_call(call % 5);
  }
}

int main(int, char** argv) {
  et::runtime_init();
  exercise_arena();
  std::ifstream stream(argv[1], std::ios::binary);
  const std::string original(std::istreambuf_iterator<char>(stream), {});
  int accepted = 0, ran = 0;
  for (int round = atoi(argv[2]); round; --round) {
    const std::string file = damaged(original);
    const size_t shift = below(10) ? 0 : 4;
    std::vector<char> exact(shift + file.size());  // so that the sanitizer sees a read past the end
    std::copy(file.begin(), file.end(), exact.begin() + shift);
    accepted += package_reader_accepts(exact.data() + shift, file.size());
    ran += delegate_runs(exact.data() + shift, file.size());
  }
  printf("%d %d\n", accepted, ran);
}
