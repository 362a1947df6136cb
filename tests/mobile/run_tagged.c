/* Runs each method of a package on an input of ones, whose memory has another tag than what follows it.
   With a second argument it reads past such memory itself, which shows that tags are checked. */
#include <latebind/package.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#define GRANULE 16

static char* tagged(size_t bytes) {
  char* const plain = (char*)mmap(NULL, bytes + 4096, PROT_READ | PROT_WRITE | PROT_MTE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* const pointer = (char*)((uintptr_t)plain | (uintptr_t)5 << 56);
  for (size_t at = 0; at < bytes; at += GRANULE) __asm__ volatile("stg %0, [%0]" : : "r"(pointer + at) : "memory");
  return pointer + -bytes % GRANULE; /* It ends where its last granule does. */
}

int main(int argc, char** argv) {
  lbp_package* package;
  if (prctl(PR_SET_TAGGED_ADDR_CTRL, PR_TAGGED_ADDR_ENABLE | PR_MTE_TCF_SYNC, 0, 0, 0)) return 2;
  if (argc > 2) return ((volatile char*)tagged(20))[20];
  if (lbp_load(argv[1], 1, &package)) return puts(lbp_last_error()), 1;
  const char* name;
  for (int method = 0; (name = lbp_method_name(package, method)); ++method) {
    const lbp_parameter* wanted = lbp_describe_method(package, name)->inputs;
    lbp_tensor input = {NULL, wanted->dtype, wanted->rank, {0}, NULL};
    size_t count = 1;
    for (int dim = 0; dim < input.rank; ++dim) count *= input.sizes[dim] = wanted->sizes[dim];
    if (input.dtype == LBP_INT8) {
      input.data = memset(tagged(count), 1, count);
    } else {
      input.data = tagged(4 * count);
      for (size_t n = 0; n < count; ++n) ((float*)input.data)[n] = 1;
    }
    lbp_results* results;
    if (lbp_call(lbp_own_context(package), name, &input, 1, &results)) return puts(lbp_last_error()), 1;
    printf("%.9g\n", *(float*)results->tensors[0].data);
    lbp_free_results(results);
  }
  return 0;
}
