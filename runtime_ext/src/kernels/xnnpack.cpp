#include "latebind/kernels/xnnpack.h"

namespace lb::xnnpack {

const Api* find(lb_host* host) {
  static Api api;
  static bool loaded;
  static Mutex mutex;
  if (__atomic_load_n(&loaded, __ATOMIC_ACQUIRE)) return &api;
  if (!host->find_symbol) return nullptr;

  // The host is asked outside the lock, since it may take locks of its own.
  Api found;
#define LB_FIND(name)                                                                         \
  found.name = reinterpret_cast<decltype(found.name)>(host->find_symbol(host, "xnn_" #name)); \
  if (!found.name) return nullptr
  LB_FIND(initialize);
  LB_FIND(run_operator);
  LB_FIND(delete_operator);
  LB_FIND(create_fully_connected_nc_f32);
  LB_FIND(reshape_fully_connected_nc_f32);
  LB_FIND(setup_fully_connected_nc_f32);
  LB_FIND(create_convolution2d_nhwc_f32);
  LB_FIND(reshape_convolution2d_nhwc_f32);
  LB_FIND(setup_convolution2d_nhwc_f32);
  LB_FIND(create_deconvolution2d_nhwc_f32);
  LB_FIND(reshape_deconvolution2d_nhwc_f32);
  LB_FIND(setup_deconvolution2d_nhwc_f32);
#undef LB_FIND
  if (found.initialize(nullptr)) return nullptr;

  const Lock lock(mutex);
  if (!loaded) api = found;
  __atomic_store_n(&loaded, true, __ATOMIC_RELEASE);
  return &api;
}

const Api& require(lb_host* host) {
  if (const Api* api = find(host)) return *api;
  fail(LB_RUNTIME_ERROR, "frozen weights need XNNPACK, which could not be loaded. Install executorch 1.5, "
                         "or compile with freeze=False.");
}

void check(Status status) {
  constexpr Status kOutOfMemory = 6;
  if (status == kOutOfMemory) fail(LB_OUT_OF_MEMORY, "XNNPACK ran out of memory");
  if (status) fail(LB_RUNTIME_ERROR, "XNNPACK failed with status %d", status);
}

OperatorPool::~OperatorPool() {
  while (Copy* copy = idle_) {
    idle_ = copy->next;
    api_->delete_operator(copy->op);
    deallocate(copy);
  }
  deallocate(packed_);
  deallocate(reserved_);
}

OperatorPool::Copy* OperatorPool::adopt(const Api& api, Operator op) {
  api_ = &api;
  Copy* copy = static_cast<Copy*>(try_allocate(sizeof(Copy)));
  if (!copy) {
    api.delete_operator(op);
    fail(LB_OUT_OF_MEMORY, "cannot allocate an XNNPACK operator");
  }
  copy->op = op;
  return copy;
}

// A store of one entry. Deconvolution packs without looking first, so its later blocks are dropped.
WeightStore* OperatorPool::store() {
  if (store_.context) return &store_;
  static constexpr auto self = [](void* context) { return static_cast<OperatorPool*>(context); };
  store_.context = this;
  store_.look_up = [](void* context, const void*) -> size_t { return self(context)->packed_ ? 0 : SIZE_MAX; };
  store_.reserve_space = [](void* context, size_t bytes) {
    deallocate(self(context)->reserved_);
    return self(context)->reserved_ = try_allocate(bytes);
  };
  store_.look_up_or_insert = [](void* context, const void*, void*, size_t) -> size_t {
    OperatorPool* pool = self(context);
    if (pool->packed_) deallocate(pool->reserved_);
    else pool->packed_ = pool->reserved_;
    pool->reserved_ = nullptr;
    return 0;
  };
  store_.is_finalized = [](void*) { return true; };
  store_.offset_to_addr = [](void* context, size_t) { return self(context)->packed_; };
  store_.delete_cache = [](void*) { return 0; };
  store_.alias_data = [](void*, void*, void*) { return 0; };
  return &store_;
}

}  // namespace lb::xnnpack
