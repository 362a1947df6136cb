// The few functions of XNNPACK's operator API that the kernels call, and operators that threads can share.
#pragma once

#include "latebind/program/allocation.h"
#include "latebind/program/lock.h"

namespace lb::xnnpack {

using Status = int;  // 0 is success
using Operator = struct OpaqueOperator*;

// xnn_weights_cache_provider.
struct WeightStore {
  void* context;
  size_t (*look_up)(void* context, const void* key);
  void* (*reserve_space)(void* context, size_t bytes);
  size_t (*look_up_or_insert)(void* context, const void* key, void* block, size_t bytes);
  bool (*is_finalized)(void* context);
  void* (*offset_to_addr)(void* context, size_t offset);
  Status (*delete_cache)(void* context);
  Status (*alias_data)(void* context, void* alias, void* original);
};

using CreateConvolution = Status (*)(
    uint32_t top, uint32_t right, uint32_t bottom, uint32_t left, uint32_t kernel_height,
    uint32_t kernel_width, uint32_t stride_height, uint32_t stride_width, uint32_t dilation_height,
    uint32_t dilation_width, uint32_t groups, size_t group_inputs, size_t group_outputs, size_t input_stride,
    size_t output_stride, const f32* weight, const f32* bias, f32 low, f32 high, uint32_t flags, WeightStore*,
    Operator*);

// Each member is the function whose name is "xnn_" and its own.
struct Api {
  Status (*initialize)(const void* allocator);
  Status (*run_operator)(Operator, void* pool);
  Status (*delete_operator)(Operator);

  Status (*create_fully_connected_nc_f32)(size_t inputs, size_t outputs, size_t input_stride,
                                          size_t output_stride, const f32* weight, const f32* bias, f32 low,
                                          f32 high, uint32_t flags, WeightStore*, Operator*);
  Status (*reshape_fully_connected_nc_f32)(Operator, size_t rows, void* pool);
  Status (*setup_fully_connected_nc_f32)(Operator, const f32* input, f32* output);

  CreateConvolution create_convolution2d_nhwc_f32;
  Status (*reshape_convolution2d_nhwc_f32)(Operator, size_t batch, size_t height, size_t width,
                                           size_t* workspace_size, size_t* out_height, size_t* out_width,
                                           void* pool);
  Status (*setup_convolution2d_nhwc_f32)(Operator, void* workspace, const f32* input, f32* output);

  CreateConvolution create_deconvolution2d_nhwc_f32;
  Status (*reshape_deconvolution2d_nhwc_f32)(Operator, size_t batch, size_t height, size_t width,
                                             uint32_t extra_height, uint32_t extra_width, size_t* out_height,
                                             size_t* out_width, void* pool);
  Status (*setup_deconvolution2d_nhwc_f32)(Operator, const f32* input, f32* output);
};

constexpr f32 kUnbounded = __builtin_inff();
// The bytes that XNNPACK may read past an input. With memory tagging that faults even within a page, so the end
// of an input is always copied to scratch memory, which is padded.
constexpr int kOverRead = 16;

// Null if the host has no XNNPACK.
const Api* find(lb_host* host);
const Api& require(lb_host* host);

void check(Status status);

// An operator serves one thread at a time. This lends out copies of one, which share its packed weights.
class OperatorPool : public OnHeap {
  struct Copy {
    Operator op;
    Copy* next;
  };

 public:
  class Loan {
   public:
    // create(store, &op) makes a copy, should none be idle. Only the first call has to pack weights.
    template <class Create>
    Loan(OperatorPool& pool, const Api& api, const Create& create) : pool_(pool) {
      const Lock lock(pool.mutex_);
      if ((copy_ = pool.idle_)) {
        pool.idle_ = copy_->next;
      } else {
        Operator op = nullptr;
        check(create(pool.store(), &op));
        copy_ = pool.adopt(api, op);
      }
    }
    Loan(const Loan&) = delete;
    ~Loan() {
      const Lock lock(pool_.mutex_);
      copy_->next = pool_.idle_, pool_.idle_ = copy_;
    }
    operator Operator() const { return copy_->op; }

   private:
    OperatorPool& pool_;
    Copy* copy_;
  };

  OperatorPool() = default;
  OperatorPool(const OperatorPool&) = delete;
  ~OperatorPool();

  // Makes copies until there are `count`, and calls prepare(op) on each. Otherwise the first call in which
  // threads happen to meet would allocate, however late that came.
  template <class Create, class Prepare>
  void stock(int count, const Api& api, const Create& create, const Prepare& prepare, int held = 0) {
    if (held == 0 && __atomic_load_n(&stocked_, __ATOMIC_RELAXED) >= count) return;
    const Loan op(*this, api, create);
    prepare(Operator(op));
    if (held + 1 < count) stock(count, api, create, prepare, held + 1);
    else __atomic_store_n(&stocked_, count, __ATOMIC_RELAXED);
  }

  // Only for use inside `create`.
  bool is_packed() const { return packed_; }

 private:
  WeightStore* store();
  Copy* adopt(const Api& api, Operator op);

  Mutex mutex_;
  const Api* api_ = nullptr;
  Copy* idle_ = nullptr;
  int stocked_ = 0;
  WeightStore store_{};
  void* packed_ = nullptr;
  void* reserved_ = nullptr;
};

}  // namespace lb::xnnpack
