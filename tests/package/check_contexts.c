/* Runs the package of test_methods.py by method and in several contexts. Exits with the line that failed. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <string.h>
#include <time.h>

#include "latebind/package.h"

#define CHECK(condition) \
  if (!(condition)) return __LINE__

/* The first element of the first result, or minus the status. */
static float call(lbp_context* context, const char* method, float value) {
  float row[2] = {value, value};
  const lbp_tensor input = {row, LBP_FLOAT32, 2, {1, 2}, NULL};
  lbp_results* results;
  const lbp_status status = lbp_call(context, method, &input, 1, &results);
  if (status) return -(float)status;
  value = *(const float*)results->tensors[0].data;
  lbp_free_results(results);
  return value;
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int has_ended;

static void* cancel_until_it_ends(void* context) {
  const struct timespec pause = {0, 1000000};
  for (int ended = 0; !ended; nanosleep(&pause, NULL)) {
    pthread_mutex_lock(&mutex);
    if (!(ended = has_ended)) lbp_cancel(context);
    pthread_mutex_unlock(&mutex);
  }
  return NULL;
}

int main(int count, char** arguments) {
  lbp_package* package;
  lbp_context *own, *other;
  pthread_t thread;
  float drawn, status;
  CHECK(count == 2 && lbp_load(arguments[1], 1, &package) == LBP_OK);
  CHECK(!strcmp(lbp_method_name(package, 0), "count") && !strcmp(lbp_method_name(package, 1), "listen"));
  CHECK(!lbp_method_name(package, 5) && !lbp_method_name(package, -1) && !lbp_describe_method(package, "none"));
  CHECK(lbp_describe_method(package, "count") == lbp_describe(package));
  CHECK(lbp_describe_method(package, "listen")->inputs[0].sizes[0] == LBP_DYNAMIC);

  own = lbp_own_context(package);
  CHECK(call(own, "listen", 1) == 1 && call(own, "listen", 1) == 2);
  CHECK(lbp_new_context(package, &other) == LBP_OK && call(other, "listen", 1) == 1);
  CHECK(call(own, NULL, 0) == 202 && call(other, "count", 0) == 101);
  CHECK(call(own, "none", 0) == -LBP_BAD_INPUT && strstr(lbp_last_error(), "no method 'none'"));

  drawn = call(own, "draw", 0);
  CHECK(call(own, "draw", 0) != drawn && call(other, "draw", 0) == drawn);
  lbp_reset(own);
  CHECK(call(own, "count", 0) == 0 && call(own, "draw", 0) == drawn && call(other, "count", 0) == 101);

  CHECK(!pthread_create(&thread, NULL, cancel_until_it_ends, other));
  status = call(other, "spin", 1);
  pthread_mutex_lock(&mutex);
  has_ended = 1;
  pthread_mutex_unlock(&mutex);
  CHECK(!pthread_join(thread, NULL) && status == -LBP_CANCELLED && call(other, "count", 0) == 101);
  lbp_cancel(other);
  CHECK(call(other, "spin", -1) == 2);

  lbp_free_context(other);
  lbp_free_context(own);
  lbp_free(package);
  return 0;
}
