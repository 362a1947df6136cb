/* Follows a script of calls, in the form that scripted.py describes. Context 1's weights come from memory. */
#include <inttypes.h>
#include <latebind/package.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE* script;

static double number(void) {
  double x;
  if (fscanf(script, "%lf", &x) != 1) exit(2);
  return x;
}

static int64_t count_of(const lbp_tensor* x) {
  int64_t count = 1;
  for (int dim = 0; dim < x->rank; ++dim) count *= x->sizes[dim];
  return count;
}

static void read_tensor(lbp_tensor* x) {
  x->dtype = (int32_t)number(), x->rank = (int32_t)number(), x->strides = NULL;
  for (int dim = 0; dim < x->rank; ++dim) x->sizes[dim] = (int64_t)number();
  x->data = malloc(8 * count_of(x) + 1);
  for (int64_t n = 0; n < count_of(x); ++n) {
    if (x->dtype == LBP_INT64) ((int64_t*)x->data)[n] = (int64_t)number();
    else ((float*)x->data)[n] = (float)number();
  }
}

static void print_tensor(const lbp_tensor* x) {
  printf(" %d %d", x->dtype, x->rank);
  for (int dim = 0; dim < x->rank; ++dim) printf(" %" PRId64, x->sizes[dim]);
  for (int64_t n = 0; n < count_of(x); ++n)
    printf(" %.9g", x->dtype == LBP_INT64 ? (double)((int64_t*)x->data)[n] : ((float*)x->data)[n]);
}

static lbp_status load_from_memory(const char* path, lbp_package** package) {
  static char bytes[1 << 20];
  FILE* file = fopen(path, "rb");
  const size_t size = fread(bytes + 1, 1, sizeof bytes - 1, file);
  const lbp_status status = lbp_load_memory(bytes + 1, size, 2, package);
  memset(bytes, 0, sizeof bytes);
  fclose(file);
  return status;
}

int main(int argc, char** argv) {
  lbp_package *from_path, *from_memory;
  lbp_context* contexts[2];
  if (argc != 3 || lbp_load(argv[1], 0, &from_path) || load_from_memory(argv[1], &from_memory) ||
      lbp_new_context(from_memory, &contexts[1]))
    return puts(lbp_last_error()), 1;
  contexts[0] = lbp_own_context(from_path);
  script = fopen(argv[2], "r");
  char method[64];
  for (int context; fscanf(script, "%d %63s", &context, method) == 2;) {
    lbp_tensor inputs[4];
    lbp_results* results;
    const int count = (int)number();
    for (int n = 0; n < count; ++n) read_tensor(&inputs[n]);
    if (strcmp(method, "reset") == 0) {
      lbp_reset(contexts[context]);
    } else if (lbp_call(contexts[context], method, inputs, count, &results)) {
      printf("error: %.*s\n", (int)strcspn(lbp_last_error(), "\n"), lbp_last_error());
    } else {
      printf("%d", results->count);
      for (int n = 0; n < results->count; ++n) print_tensor(&results->tensors[n]);
      puts("");
      lbp_free_results(results);
    }
    for (int n = 0; n < count; ++n) free(inputs[n].data);
  }
  lbp_free_context(contexts[1]);
  lbp_free(from_path), lbp_free(from_memory);
  return 0;
}
