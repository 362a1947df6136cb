// Runs two models through ExecuTorch's own API, with no Python or libtorch. In this folder:
//
//   python convert.py models
//   cmake -B build -DCMAKE_PREFIX_PATH=$(python -c 'import executorch; print(*executorch.__path__)')
//   cmake --build build --parallel
//   build/mobile_example models
//
// A second argument names a file that receives every input and output, as lines of JSON.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::extension::from_blob;
using executorch::extension::Module;
using executorch::runtime::EValue;

namespace {

void record(FILE* file, const std::vector<EValue>& values) {
  if (!file) return;
  for (const EValue& value : values) {
    const Tensor& tensor = value.toTensor();
    fputs("{\"shape\": [", file);
    for (int dim = 0; dim < tensor.dim(); ++dim) fprintf(file, "%s%d", dim ? ", " : "", int(tensor.size(dim)));
    fputs("], \"elements\": [", file);
    for (int n = 0; n < tensor.numel(); ++n) {
      if (n) fputs(", ", file);
      if (tensor.scalar_type() == ScalarType::Float) fprintf(file, "%.9e", tensor.const_data_ptr<float>()[n]);
      else fprintf(file, "%lld", (long long)tensor.const_data_ptr<int64_t>()[n]);
    }
    fputs("]}\n", file);
  }
}

// The outputs last until the module's next call. ExecuTorch logs why a call failed.
std::vector<EValue> run(Module& module, const std::vector<EValue>& inputs, FILE* records) {
  auto outputs = module.forward(inputs);
  if (!outputs.ok()) exit(EXIT_FAILURE);
  record(records, inputs);
  record(records, *outputs);
  return *outputs;
}

void analyse_tones(Module& spectrum, int batch, FILE* records) {
  constexpr int kSamples = 224;
  std::vector<float> signals(batch * kSamples);
  for (int row = 0; row < batch; ++row)
    for (int n = 0; n < kSamples; ++n) signals[row * kSamples + n] = std::sin(0.1f * (row + 1) * n);

  const auto input = from_blob(signals.data(), {batch, kSamples});
  const Tensor magnitudes = run(spectrum, {input}, records)[0].toTensor();
  const float* first = magnitudes.const_data_ptr<float>();
  printf("spectrum: %d x %d magnitudes; the first signal peaks in bin %d\n", int(magnitudes.size(0)),
         int(magnitudes.size(1)), int(std::max_element(first, first + magnitudes.size(1)) - first));
}

// Two anchors lie on each object, so suppression has work to do.
void detect(Module& detector, int objects, FILE* records) {
  constexpr int kAnchors = 200, kClasses = 3;
  std::vector<float> boxes, logits(kAnchors * kClasses, -4.0f);
  for (int anchor = 0; anchor < kAnchors; ++anchor) {
    const int object = anchor / 2;
    const float left = 20.0f * object + anchor % 2;
    boxes.insert(boxes.end(), {left, 0, left + 10, 10});
    if (object < objects) logits[anchor * kClasses + object % kClasses] = 3 - 0.01f * anchor;
  }

  const auto box_input = from_blob(boxes.data(), {kAnchors, 4});
  const auto logit_input = from_blob(logits.data(), {kAnchors, kClasses});
  const Tensor scores = run(detector, {box_input, logit_input}, records)[1].toTensor();
  printf("detector: %d found", int(scores.size(0)));
  if (scores.size(0)) printf("; the best scores %.3f", scores.const_data_ptr<float>()[0]);
  puts("");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return fprintf(stderr, "usage: %s MODELS [RECORDS]\n", argv[0]), EXIT_FAILURE;
  FILE* records = argc > 2 ? fopen(argv[2], "w") : nullptr;
  if (argc > 2 && !records) return perror(argv[2]), EXIT_FAILURE;

  Module spectrum(std::string(argv[1]) + "/spectrum.pte", Module::LoadMode::Mmap);
  Module detector(std::string(argv[1]) + "/detector.pte");
  for (const int batch : {1, 7, 10}) analyse_tones(spectrum, batch, records);
  for (const int objects : {0, 1, 40}) detect(detector, objects, records);
  return records && fclose(records) ? EXIT_FAILURE : EXIT_SUCCESS;
}
