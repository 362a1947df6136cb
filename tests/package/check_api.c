/* Drives the C API on the package of `Ledger`. It prints the first check that fails. */
#define _POSIX_C_SOURCE 200809L
#include <latebind/package.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
  if (!(condition)) printf("line %d: %s (%s)\n", __LINE__, #condition, lbp_last_error()), exit(1)

enum { CALLERS = 4, CALLS = 25, ROWS = 90000 };

static int64_t integer(const lbp_results* results, int n) { return *(int64_t*)results->tensors[n].data; }

static void check_signature(const lbp_signature* signature) {
  CHECK(signature->input_count == 2 && signature->output_count == 6);
  const lbp_parameter* totals = &signature->inputs[0];
  CHECK(!strcmp(totals->name, "totals") && totals->dtype == LBP_FLOAT32 && totals->is_mutated);
  CHECK(totals->rank == 2 && totals->sizes[0] == LBP_DYNAMIC && totals->sizes[1] == 3);
  CHECK(signature->outputs[3].dtype == LBP_INT64 && signature->outputs[3].rank == 0);
}

static void check_strides_and_errors(lbp_package* package) {
  float columns[3][2] = {{0, 1}, {10, 11}, {20, 21}};
  int64_t backwards[] = {7, 2};
  const int64_t transposed[] = {1, 2}, reversed[] = {-1};
  lbp_tensor inputs[] = {{columns, LBP_FLOAT32, 2, {2, 3}, transposed},
                         {backwards + 1, LBP_INT64, 1, {2}, reversed}};
  lbp_results *results, *none;
  CHECK(lbp_run(package, inputs, 2, &results) == LBP_OK);
  const float expected[] = {2, 8, 12, 18, 22, 28};
  CHECK(!memcmp(columns, expected, sizeof expected));
  CHECK(results->tensors[1].sizes[0] == 3 && !memcmp(results->tensors[1].data, expected, sizeof expected));
  CHECK(integer(results, 0) == 1 && integer(results, 3) == 1);
  CHECK(integer(results, 4) == 2 && results->tensors[4].data != inputs[1].data);

  CHECK(lbp_run(package, inputs, 1, &none) == LBP_BAD_INPUT && !none);
  backwards[0] = 10;
  CHECK(lbp_run(package, inputs, 2, &none) == LBP_FAILED && strstr(lbp_last_error(), "index"));
  inputs[1].data = NULL;
  CHECK(lbp_run(package, inputs, 2, &none) == LBP_BAD_INPUT && strstr(lbp_last_error(), "null"));
  inputs[1].dtype = LBP_INT32;
  CHECK(lbp_run(package, inputs, 2, &none) == LBP_BAD_INPUT);
  CHECK(!strcmp(lbp_last_error(), "argument 'index': expected dtype int64, but got int32"));
  inputs[0].rank = 99;
  CHECK(lbp_run(package, inputs, 2, &none) == LBP_BAD_INPUT && strstr(lbp_last_error(), "rank 2"));
  lbp_free_results(results);
}

/* Large enough for the thread pool. */
static void* call_repeatedly(void* package) {
  float* totals = calloc(3 * ROWS, sizeof *totals);
  int64_t* index = malloc(ROWS * sizeof *index);
  for (int row = 0; row < ROWS; ++row) index[row] = row % 10;
  const lbp_tensor inputs[] = {{totals, LBP_FLOAT32, 2, {ROWS, 3}, NULL},
                               {index, LBP_INT64, 1, {ROWS}, NULL}};
  for (int call = 0; call < CALLS; ++call) {
    lbp_results* results;
    CHECK(lbp_run(package, inputs, 2, &results) == LBP_OK && integer(results, 3) == ROWS / 2);
    lbp_free_results(results);
  }
  for (int n = 0; n < 3 * ROWS; ++n) CHECK(totals[n] == CALLS * (n / 3 % 10));
  free(totals), free(index);
  return NULL;
}

static lbp_results* run_on_no_rows(lbp_package* package) {
  const lbp_tensor inputs[] = {{NULL, LBP_FLOAT32, 2, {0, 3}, NULL}, {NULL, LBP_INT64, 1, {0}, NULL}};
  lbp_results* results;
  CHECK(lbp_run(package, inputs, 2, &results) == LBP_OK);
  return results;
}

int main(int argc, char** argv) {
  lbp_package *package, *other;
  CHECK(argc == 2 && lbp_api_version() == LBP_API_VERSION);
  CHECK(lbp_load("no such file", 0, &other) == LBP_BAD_PACKAGE && !other);
  CHECK(lbp_load(argv[1], 3, &package) == LBP_OK && lbp_load(argv[1], 1, &other) == LBP_OK);
  check_signature(lbp_describe(package));
  check_strides_and_errors(package);

  pthread_t callers[CALLERS];
  for (int n = 0; n < CALLERS; ++n) pthread_create(&callers[n], NULL, call_repeatedly, package);
  for (int n = 0; n < CALLERS; ++n) pthread_join(callers[n], NULL);

  int status;
  if (fork() == 0) call_repeatedly(package), _exit(0);
  CHECK(wait(&status) > 0 && status == 0);

  /* Each load has its own state, and results outlive it. */
  lbp_results *many = run_on_no_rows(package), *first = run_on_no_rows(other);
  lbp_free(package), lbp_free(other), lbp_free(NULL);
  CHECK(integer(many, 0) == 2 + CALLERS * CALLS && integer(first, 0) == 1);
  CHECK(((float*)first->tensors[2].data)[2] == 4);
  lbp_free_results(many), lbp_free_results(first), lbp_free_results(NULL);
  return 0;
}
