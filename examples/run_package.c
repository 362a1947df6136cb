/* Runs a detector from C, with no Python or PyTorch in the process.

     python examples/package_detector.py detector.lbp
     latebind runtime -o runtime
     cc examples/run_package.c -Iruntime/include -Lruntime/lib -llatebind -o detect
     LD_LIBRARY_PATH=runtime/lib ./detect detector.lbp
*/
#include <latebind/package.h>
#include <stdio.h>
#include <string.h>

enum { ANCHORS = 200, CLASSES = 3 };

static void print_parameters(const char* heading, const lbp_parameter* parameters, int count) {
  for (int n = 0; n < count; ++n) {
    printf("%s %s [", heading, parameters[n].name);
    for (int dim = 0; dim < parameters[n].rank; ++dim) {
      if (dim) printf(", ");
      if (parameters[n].sizes[dim] == LBP_DYNAMIC) printf("?");
      else printf("%lld", (long long)parameters[n].sizes[dim]);
    }
    printf("]\n");
  }
}

/* Makes up a head's output, in which two overlapping anchors see each object, and prints the detections. */
static lbp_status detect(lbp_package* package, int objects) {
  float boxes[ANCHORS][4], logits[ANCHORS][CLASSES];
  for (int anchor = 0; anchor < ANCHORS; ++anchor) {
    const int object = anchor / 2;
    const float left = 20.0f * object + anchor % 2;
    const float corners[4] = {left, 0, left + 10, 10};
    memcpy(boxes[anchor], corners, sizeof corners);
    for (int label = 0; label < CLASSES; ++label)
      logits[anchor][label] = object < objects && label == object % CLASSES ? 3 - 0.01f * anchor : -4;
  }
  const lbp_tensor inputs[] = {{boxes, LBP_FLOAT32, 2, {ANCHORS, 4}, NULL},
                               {logits, LBP_FLOAT32, 2, {ANCHORS, CLASSES}, NULL}};

  lbp_results* results;
  const lbp_status status = lbp_run(package, inputs, 2, &results);
  if (status != LBP_OK) return status;
  const int count = (int)results->tensors[0].sizes[0];
  const float* box = results->tensors[0].data;
  const float* scores = results->tensors[1].data;
  const int64_t* labels = results->tensors[2].data;
  printf("%d boxes\n", count);
  for (int n = 0; n < count && n < 3; ++n, box += 4)
    printf("  class %d, score %.3f, at %g %g %g %g\n", (int)labels[n], scores[n], box[0], box[1], box[2],
           box[3]);
  lbp_free_results(results);
  return LBP_OK;
}

static const char* is_mapped(const char* library) {
  char line[4096];
  int found = 0;
  FILE* maps = fopen("/proc/self/maps", "r");
  if (!maps) return "unknown";
  while (fgets(line, sizeof line, maps)) found |= strstr(line, library) != NULL;
  fclose(maps);
  return found ? "yes" : "no";
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s detector.lbp\n", argv[0]);
    return 2;
  }
  lbp_package* package;
  lbp_status status = lbp_load(argv[1], 0, &package);
  if (status == LBP_OK) {
    const lbp_signature* signature = lbp_describe(package);
    printf("code for %s\n", signature->cpu_level);
    print_parameters("input", signature->inputs, signature->input_count);
    print_parameters("output", signature->outputs, signature->output_count);
    const int objects[] = {0, 1, 40};
    for (int n = 0; n < 3 && status == LBP_OK; ++n) status = detect(package, objects[n]);
    printf("libtorch mapped: %s, libpython mapped: %s\n", is_mapped("/libtorch"), is_mapped("/libpython"));
  }
  if (status != LBP_OK) fprintf(stderr, "%s\n", lbp_last_error());
  lbp_free(package);
  return status != LBP_OK;
}
