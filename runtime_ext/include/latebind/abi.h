/* The C ABI between a compiled program and the host that runs it. */
#ifndef LATEBIND_ABI_H
#define LATEBIND_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LB_ABI_VERSION 1
#define LB_MAX_RANK 16
#define LB_MESSAGE_SIZE 1024
/* Scratch blocks are aligned to this, and this many bytes past their end may be read. */
#define LB_SCRATCH_PADDING 64

typedef enum lb_status {
  LB_OK = 0,
  LB_RUNTIME_ERROR = 1,
  LB_INDEX_ERROR = 2,
  LB_VALUE_ERROR = 3,
  LB_OUT_OF_MEMORY = 4,
  LB_HOST_ERROR = 5, /* a callback failed, and the host knows why */
  LB_ZERO_DIVISION = 6,
  LB_OVERFLOW_ERROR = 7,
  LB_LINALG_ERROR = 8
} lb_status;

typedef enum lb_dtype {
  LB_BOOL, LB_UINT8, LB_INT8, LB_INT16, LB_INT32, LB_INT64,
  LB_FLOAT16, LB_BFLOAT16, LB_FLOAT32, LB_FLOAT64, LB_COMPLEX64, LB_COMPLEX128,
  LB_OPAQUE /* any other: it only passes between inputs, fallbacks and outputs */
} lb_dtype;

/* An argument or a result: a strided tensor, or a number (rank -1). */
typedef struct lb_value {
  void* data;
  void* owner;    /* the host's handle for the tensor that `data` points into */
  int64_t offset; /* of `data` from the owner's first element, in elements */
  int32_t dtype;
  int32_t rank;
  int32_t is_whole; /* the tensor is its owner, not another view of the owner's memory */
  union {
    int64_t integer; /* LB_BOOL and LB_INT64 numbers */
    double real;     /* LB_FLOAT64 numbers */
  };
  int64_t sizes[LB_MAX_RANK];
  int64_t strides[LB_MAX_RANK];
} lb_value;

/* What a program needs from its host during one call. Only the calling thread uses it. */
typedef struct lb_host {
  int32_t threads;
  /* Calls task(closure, thread) once for each thread < count, concurrently if it can. */
  void (*parallel)(struct lb_host*, int32_t count, void (*task)(void*, int32_t), void* closure);

  void* (*allocate_scratch)(struct lb_host*, size_t bytes); /* NULL on failure */
  void (*free_scratch)(struct lb_host*, void* block);

  /* Sets `data` and `owner` for the dtype, sizes and strides given. The program releases the
     owner, unless it returns it; the host frees whatever remains when the call ends. */
  lb_status (*allocate_tensor)(struct lb_host*, lb_value* tensor);
  void (*release_tensor)(struct lb_host*, void* owner);

  /* Runs the program's fallback number `index`. NULL where there is no ATen. */
  lb_status (*fallback)(struct lb_host*, int32_t index, const lb_value* arguments,
                        int32_t argument_count, lb_value* results, int32_t result_count);

  /* The address of a C function of XNNPACK ("xnn_*") or of a BLAS ("sgemm_"), or of the host's own
     "lb_lend_generator", "lb_poll" or "lb_mark", or that of its "lb_shared_panels"; or NULL. */
  void* (*find_symbol)(struct lb_host*, const char* name);

  char message[LB_MESSAGE_SIZE]; /* why the call failed */
} lb_host;

#define LB_GENERATOR_WORDS 624

/* The state of an MT19937 generator, as PyTorch keeps it. */
typedef struct lb_generator {
  uint32_t words[LB_GENERATOR_WORDS];
  int32_t used; /* how many of them have been drawn */
  int32_t has_spare_normal;
  double spare_normal;
} lb_generator;

/* Calls `draw` on the host's generator, which nothing else may use meanwhile. It may call it again
   on another state, and then the last call counts. A program whose host has none uses its own. */
typedef lb_status lb_lend_generator(lb_host*, void (*draw)(lb_generator*, const void*), const void* closure);

/* Called at each step of a loop. Any status but LB_OK ends the call: this is how Ctrl-C stops one. */
typedef lb_status lb_poll(lb_host*);

/* Called as each kernel starts, with the user's line and module, and with three NULLs when the last has ended.
   A host offers it only while it profiles. */
typedef void lb_mark(const char* kernel, const char* location, const char* module);

/* A compiled library exports one of these, named `latebind_program`. */
typedef struct lb_program {
  int32_t abi_version;
  int32_t input_count;
  int32_t output_count;
  /* An instance holds what outlives a call, such as packed weights. Threads may share one. */
  void* (*create)(void);
  void (*destroy)(void* instance);
  lb_status (*run)(void* instance, lb_host* host, const lb_value* inputs, lb_value* outputs);
} lb_program;

#ifdef __cplusplus
}
#endif
#endif
