// The ExecuTorch backend. Every model's library holds a copy, and the first to load serves them all,
// since ExecuTorch has room for only 16 backends.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/log.h>
#include <executorch/runtime/platform/runtime.h>

#include <atomic>

#include "executorch/session.h"
#include "package/processor.h"

namespace et = executorch::runtime;

// What one library knows of another's backend. A change needs a new name.
class LatebindBackend : public et::BackendInterface {
 public:
  static constexpr char kName[] = "LatebindBackend";
  virtual void add(lb_model& model) = 0;
};

namespace lb::delegate {
namespace {

lb_thread* this_thread() {
  thread_local lb_thread thread;
  return &thread;
}

// Line by line, since ExecuTorch cuts a message at 255 characters.
et::Error report(lb_status status, const char* message, et::Error error) {
  this_thread()->status = status;
  snprintf(this_thread()->message, LB_MESSAGE_SIZE, "%s", message);
  for (const char* line = message; *line; line += *line == '\n') {
    const int length = int(strcspn(line, "\n"));
    ET_LOG(Error, "latebind: %.*s", length, line);
    line += length;
  }
  return status == LB_OUT_OF_MEMORY ? et::Error::MemoryAllocationFailed : error;
}

// No exception may reach ExecuTorch.
template <class Body>
et::Error guarded(et::Error error, const Body& body) {
  this_thread()->status = LB_OK;
  try {
    body();
    return et::Error::Ok;
  } catch (const Error& failure) {
    return report(failure.status, failure.message, error);
  } catch (const std::bad_alloc&) {
    return report(LB_OUT_OF_MEMORY, "out of memory", error);
  }
}

void check_processor(const lb_model& model) {
  const std::vector<std::string_view> levels = package::supported_levels();
  if (*model.level && std::find(levels.begin(), levels.end(), model.level) == levels.end())
    fail(LB_RUNTIME_ERROR, "its library needs an %s processor. Build another from its sources", model.level);
}

class Backend final : public LatebindBackend {
 public:
  void add(lb_model& model) override {
    model.this_thread = this_thread;
    model.next = models_.load();
    while (!models_.compare_exchange_weak(model.next, &model)) {}
  }

  bool is_available() const override { return true; }

  // ExecuTorch keeps `processed`, which holds the weights, until it has called `destroy`.
  et::Result<et::DelegateHandle*> init(et::BackendInitContext&, et::FreeableBuffer* processed,
                                       et::ArrayRef<et::CompileSpec>) const override {
    et::DelegateHandle* handle = nullptr;
    const et::Error error = guarded(et::Error::DelegateInvalidCompatibility, [&] {
      auto payload = std::make_unique<Payload>(processed->data(), processed->size());
      const lb_model& model = find(payload->model_id());
      check_processor(model);
      handle = new Session(model, std::move(payload));
    });
    if (error != et::Error::Ok) return error;
    return handle;
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override {
    return guarded(et::Error::InvalidArgument, [&] { static_cast<Session*>(handle)->run(arguments); });
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Session*>(handle); }

 private:
  const lb_model& find(const std::string& id) const {
    for (const lb_model* model = models_; model; model = model->next)
      if (id == model->id) return *model;
    fail(LB_RUNTIME_ERROR,
         "this .pte is paired with the wrong library: it needs model %.64s, which no loaded library holds.\n"
         "Link the library that was written beside it, or build that from its sources.",
         id.c_str());
  }

  std::atomic<lb_model*> models_{nullptr};
};

}  // namespace

bool register_model(lb_model& model) {
  auto* backend = static_cast<LatebindBackend*>(et::get_backend_class(LatebindBackend::kName));
  if (!backend) {
    backend = new Backend;  // never destroyed, since methods may outlive this library's static objects
    if (et::register_backend({LatebindBackend::kName, backend}) != et::Error::Ok) {
      et::runtime_init();
      ET_LOG(Error, "latebind: ExecuTorch has no room for another backend");
      return false;
    }
  }
  backend->add(model);
  return true;
}

}  // namespace lb::delegate
