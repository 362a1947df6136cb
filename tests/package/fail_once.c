/* Calls the package of test_state.py with a probe that is out of range, and then with a good one. */
#include <stdio.h>

#include "latebind/package.h"

int main(int count, char** arguments) {
  int64_t slot = 3, probe = 1000;
  const lbp_tensor inputs[] = {{&slot, LBP_INT64, 1, {1}, NULL}, {&probe, LBP_INT64, 1, {1}, NULL}};
  lbp_package* package;
  lbp_results* results;
  if (count != 2 || lbp_load(arguments[1], 1, &package)) return 1;
  if (lbp_run(package, inputs, 2, &results) != LBP_FAILED) return 2;
  slot = probe = 7;
  if (lbp_run(package, inputs, 2, &results)) return 3;
  printf("%f\n", *(const float*)results->tensors[1].data);
  lbp_free_results(results);
  lbp_free(package);
  return 0;
}
