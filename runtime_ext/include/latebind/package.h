/* Runs a latebind package (.lbp) from C or C++. `latebind runtime -o DIR` writes this header and its library.
   A library that is built from `latebind.to_sources` has the same functions, and loads its model.weights.
   A package is native code: load only those that you would run as programs. */
#ifndef LATEBIND_PACKAGE_H
#define LATEBIND_PACKAGE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add functions, enumerators, and members at the end of lbp_signature. */
#define LBP_API_VERSION 2
#define LBP_MAX_RANK 16
#define LBP_DYNAMIC (-1)
#define LBP_EXPORT __attribute__((visibility("default")))

typedef enum lbp_status {
  LBP_OK = 0,
  LBP_BAD_PACKAGE = 1, /* unreadable, damaged, too new, or for another machine */
  LBP_BAD_INPUT = 2,   /* the arguments do not fit the signature; the model did not run */
  LBP_FAILED = 3,      /* the model raised an error, such as an index out of range */
  LBP_OUT_OF_MEMORY = 4,
  LBP_CANCELLED = 5 /* lbp_cancel stopped the call */
} lbp_status;

typedef enum lbp_dtype {
  LBP_BOOL, LBP_UINT8, LBP_INT8, LBP_INT16, LBP_INT32, LBP_INT64,
  LBP_FLOAT16, LBP_BFLOAT16, LBP_FLOAT32, LBP_FLOAT64, LBP_COMPLEX64, LBP_COMPLEX128
} lbp_dtype;

/* A number is a tensor of rank 0. A jagged tensor is two: its values, then its offsets. */
typedef struct lbp_tensor {
  void* data;
  int32_t dtype; /* an lbp_dtype */
  int32_t rank;
  int64_t sizes[LBP_MAX_RANK];
  const int64_t* strides; /* in elements; NULL means contiguous, as every output is */
} lbp_tensor;

/* Describes an input or an output. */
typedef struct lbp_parameter {
  const char* name;
  int32_t dtype;
  int32_t rank;
  int64_t sizes[LBP_MAX_RANK]; /* LBP_DYNAMIC where it may differ between calls */
  int32_t is_mutated;          /* an input that the model writes to */
} lbp_parameter;

typedef struct lbp_signature {
  int32_t input_count;
  int32_t output_count;
  const lbp_parameter* inputs;
  const lbp_parameter* outputs;
  const char* cpu_level; /* the code that was chosen for this processor, such as "x86-64-v3" */
} lbp_signature;

typedef struct lbp_results {
  int32_t count;
  const lbp_tensor* tensors;
} lbp_results;

/* The code and the weights. */
typedef struct lbp_package lbp_package;
/* The state of one stream of calls: the tensors that the model changes, and a random generator. */
typedef struct lbp_context lbp_context;

/* The LBP_API_VERSION that the library was built with. */
LBP_EXPORT int32_t lbp_api_version(void);

/* A call uses at most `threads` threads; 0 means one for each available processor.
   Each load has a context of its own. */
LBP_EXPORT lbp_status lbp_load(const char* path, int32_t threads, lbp_package** package);

/* As lbp_load, from a copy of a file's bytes. They stay the caller's. */
LBP_EXPORT lbp_status lbp_load_memory(const void* bytes, size_t size, int32_t threads, lbp_package** package);

/* Describes the first method. Valid until the package is freed. */
LBP_EXPORT const lbp_signature* lbp_describe(const lbp_package* package);

/* Runs the first method in the load's own context.
   The inputs stay the caller's. The results share no memory with them or with the package, and last until
   they are freed. Any number of threads may run one package at once. On failure `*results` is NULL. */
LBP_EXPORT lbp_status lbp_run(lbp_package* package, const lbp_tensor* inputs, int32_t input_count,
                              lbp_results** results);

/* Both take NULL. A package must not be running when it is freed. */
LBP_EXPORT void lbp_free_results(lbp_results* results);
LBP_EXPORT void lbp_free(lbp_package* package);

/* NULL past the last method. The method of a package that was built from one program is "forward". */
LBP_EXPORT const char* lbp_method_name(const lbp_package* package, int32_t index);

/* NULL if there is no such method. */
LBP_EXPORT const lbp_signature* lbp_describe_method(const lbp_package* package, const char* method);

/* The context that lbp_run uses. It is freed with the package. */
LBP_EXPORT lbp_context* lbp_own_context(lbp_package* package);

/* Another context on the same weights, with the state as it was packaged. Free it before the package. */
LBP_EXPORT lbp_status lbp_new_context(lbp_package* package, lbp_context** context);

/* As lbp_run, for any method in any context. A NULL `method` means the first. Calls that use one context's
   state take turns, and a call that fails leaves that state as it was. */
LBP_EXPORT lbp_status lbp_call(lbp_context* context, const char* method, const lbp_tensor* inputs,
                               int32_t input_count, lbp_results** results);

/* Makes the context as a new one is, once any call that uses its state has ended. */
LBP_EXPORT void lbp_reset(lbp_context* context);

/* Stops the calls that have started in this context, each at the next step of a loop. It does not wait for
   them, and has no effect on later calls. Any thread, or a signal handler, may call it. */
LBP_EXPORT void lbp_cancel(lbp_context* context);

/* Takes NULL. A context must not be running when it is freed. */
LBP_EXPORT void lbp_free_context(lbp_context* context);

/* Why this thread's latest failed call failed. */
LBP_EXPORT const char* lbp_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
