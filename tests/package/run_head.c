/* Prints what the package of `Head` gives for one row of ones. */
#include <latebind/package.h>
#include <stdio.h>

int main(int argc, char** argv) {
  float x[8] = {1, 1, 1, 1, 1, 1, 1, 1};
  uint8_t keep = 1;
  const lbp_tensor inputs[] = {{x, LBP_FLOAT32, 2, {1, 8}, NULL}, {&keep, LBP_BOOL, 1, {1}, NULL}};
  lbp_package* package;
  lbp_results* results;
  if (argc != 2 || lbp_load(argv[1], 0, &package) || lbp_run(package, inputs, 2, &results)) {
    puts(lbp_last_error());
    return 1;
  }
  for (int n = 0; n < results->tensors[0].sizes[1]; ++n)
    printf("%.9g\n", ((float*)results->tensors[0].data)[n]);
  lbp_free_results(results);
  lbp_free(package);
  return 0;
}
