// The ExecuTorch backend. Every model's library holds a copy, and the first to load serves all that have its
// version of the payload, since ExecuTorch has room for only 16 backends.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/log.h>
#include <executorch/runtime/platform/runtime.h>

#include <atomic>

#include "executorch/session.h"
#include "latebind/delegate.h"
#include "package/processor.h"

namespace et = executorch::runtime;

// What one library knows of another's backend. A change needs a new name.
class LatebindBackend : public et::BackendInterface {
 public:
  static const char* name_for(int version) { return version == 1 ? "LatebindBackend" : "LatebindBackend2"; }
  virtual void add(lb_model& model) = 0;
};

namespace lb::delegate {
namespace {

lb_thread* (*this_thread)() = [] {
  thread_local lb_thread thread;
  return &thread;
};

// So that a thread has one last error, whichever library's backend serves a model. Adding a model is the only
// way to ask a backend, so this adds one that no file names.
void share_threads_with_an_earlier_backend() {
  static lb_model nameless{"", nullptr, nullptr, "", nullptr, nullptr, nullptr};
  for (const int version : {1, 2}) {
    auto* const backend = static_cast<LatebindBackend*>(et::get_backend_class(LatebindBackend::name_for(version)));
    if (backend && !nameless.this_thread) backend->add(nameless), this_thread = nameless.this_thread;
  }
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
  explicit Backend(int version) : version_(version) {}

  void add(lb_model& model) override {
    model.this_thread = this_thread;
    model.next = models_.load();
    while (!models_.compare_exchange_weak(model.next, &model)) {}
  }

  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& loading, et::FreeableBuffer* processed,
                                       et::ArrayRef<et::CompileSpec>) const override {
    Handle* handle = nullptr;
    const et::Error error = guarded(et::Error::DelegateInvalidCompatibility, [&] {
      handle = version_ == 1 ? only_method(*processed) : named_method(loading);
    });
    if (error != et::Error::Ok) return error;
    return handle;
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override {
    return guarded(et::Error::InvalidArgument, [&] { static_cast<Handle*>(handle)->run(arguments); });
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Handle*>(handle); }

 private:
  // ExecuTorch keeps `payload` until it has called `destroy`.
  Handle* only_method(const et::FreeableBuffer& payload) const {
    const auto loaded = std::make_shared<LoadedContext>(et::FreeableBuffer(), model_in(payload));
    return new Session(loaded, loaded->model->methods.front());
  }

  // Each et::Program has one map of named data, so that tells which methods share a context.
  Handle* named_method(const et::BackendInitContext& loading) const {
    const et::NamedDataMap* const data = loading.get_named_data_map();
    if (!data || !data->get_num_keys().ok() || *data->get_num_keys() != 1)  // merged anew for each method
      fail(LB_RUNTIME_ERROR, "its methods cannot share their state if it is loaded with a file of external data");
    const auto loaded = contexts_.get(data, [&] {
      auto payload = data->get_data("latebind");
      if (!payload.ok()) fail(LB_RUNTIME_ERROR, "its payload could not be read");
      auto model = model_in(*payload);
      return std::make_shared<LoadedContext>(std::move(*payload), std::move(model));
    });
    const char* const name = loading.get_method_name();
    if (strcmp(name, "reset") == 0) return new Control(loaded, &package::Context::reset);
    if (strcmp(name, "cancel") == 0) return new Control(loaded, &package::Context::cancel);
    return new Session(loaded, loaded->model->named(name));
  }

  // Loads from one buffer share their packed weights. Each of them keeps that buffer alive, and
  // the checksum tells if the application has since filled it with another file.
  std::shared_ptr<LoadedModel> model_in(const et::FreeableBuffer& payload) const {
    package::Header header{};
    if (payload.size() >= sizeof header) memcpy(&header, payload.data(), sizeof header);
    return loaded_.get({payload.data(), header.checksum}, [&] {
      return std::make_shared<LoadedModel>(payload.data(), payload.size(), version_,
                                           [this](const std::string& id) -> const lb_model& { return find(id); });
    });
  }

  const lb_model& find(const std::string& id) const {
    for (const lb_model* model = models_; model; model = model->next)
      if (model->program && id == model->id) return check_processor(*model), *model;
    fail(LB_RUNTIME_ERROR,
         "this .pte is paired with the wrong library: it needs model %.64s, which no loaded library holds.\n"
         "Link the library that was written beside it, or build that from its sources.",
         id.c_str());
  }

  const int version_;
  std::atomic<lb_model*> models_{nullptr};
  mutable WeakMap<std::pair<const void*, uint32_t>, LoadedModel> loaded_;
  mutable WeakMap<const et::NamedDataMap*, LoadedContext> contexts_;
};

}  // namespace

bool register_model(lb_model& model, int version) {
  share_threads_with_an_earlier_backend();
  const char* const name = LatebindBackend::name_for(version);
  auto* backend = static_cast<LatebindBackend*>(et::get_backend_class(name));
  if (!backend) {
    backend = new Backend(version);  // never destroyed, since methods may outlive this library's static objects
    if (et::register_backend({name, backend}) != et::Error::Ok) {
      et::runtime_init();
      ET_LOG(Error, "latebind: ExecuTorch has no room for another backend");
      return false;
    }
  }
  backend->add(model);
  return true;
}

}  // namespace lb::delegate

// It is weak, since an application may link several models.
__attribute__((weak)) const char* latebind_last_error(void) {
  const lb_thread& thread = *lb::delegate::this_thread();
  return thread.status ? thread.message : "";
}
