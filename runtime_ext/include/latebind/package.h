/* Runs a latebind package (.lbp) from C or C++. `latebind runtime -o DIR` writes this header and its library.
   A package is native code: load only those that you would run as programs. */
#ifndef LATEBIND_PACKAGE_H
#define LATEBIND_PACKAGE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add functions, enumerators, and members at the end of lbp_signature. */
#define LBP_API_VERSION 1
#define LBP_MAX_RANK 16
#define LBP_DYNAMIC (-1)
#define LBP_EXPORT __attribute__((visibility("default")))

typedef enum lbp_status {
  LBP_OK = 0,
  LBP_BAD_PACKAGE = 1, /* unreadable, damaged, too new, or for another machine */
  LBP_BAD_INPUT = 2,   /* the arguments do not fit the signature; the model did not run */
  LBP_FAILED = 3,      /* the model raised an error, such as an index out of range */
  LBP_OUT_OF_MEMORY = 4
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

typedef struct lbp_package lbp_package;

/* The LBP_API_VERSION that the library was built with. */
LBP_EXPORT int32_t lbp_api_version(void);

/* A call uses at most `threads` threads; 0 means one for each available processor.
   Each load has its own copy of the buffers that the model mutates. */
LBP_EXPORT lbp_status lbp_load(const char* path, int32_t threads, lbp_package** package);

/* Valid until the package is freed. */
LBP_EXPORT const lbp_signature* lbp_describe(const lbp_package* package);

/* The inputs stay the caller's. The results share no memory with them or with the package, and last until
   they are freed. Any number of threads may run one package at once. On failure `*results` is NULL. */
LBP_EXPORT lbp_status lbp_run(lbp_package* package, const lbp_tensor* inputs, int32_t input_count,
                              lbp_results** results);

/* Both take NULL. A package must not be running when it is freed. */
LBP_EXPORT void lbp_free_results(lbp_results* results);
LBP_EXPORT void lbp_free(lbp_package* package);

/* Why this thread's latest failed call failed. */
LBP_EXPORT const char* lbp_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
