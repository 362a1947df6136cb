// What a .pte's methods have in common: the code and weights, and the state of each context.
#pragma once

#include <executorch/runtime/core/freeable_buffer.h>

#include <deque>
#include <map>

#include "executorch/model.h"
#include "executorch/payload.h"
#include "package/method.h"

namespace lb::delegate {

struct LoadedMethod {
  LoadedMethod(const lb_model& model, const package::Json& described, const package::Container& file,
               std::vector<package::InitialState>& state)
      : model(model),
        method(package::Json::parse(model.interface), file, state),
        name(package::method_name(described)) {
    for (const package::Json& output : described["delegate"]["outputs"].items())
      capacities.push_back(output["capacity"].index(INT64_MAX));
    if (capacities.size() != method.signature.outputs.size()) package::malformed("outputs");
    method.attach(*model.program);
  }

  const lb_model& model;
  package::Method method;
  std::string name;
  std::vector<i64> capacities;
};

struct LoadedModel {
  // `find` gives the lb_model of an id. That of a later method is the first's, a dot and its number.
  template <class Find>
  LoadedModel(const void* data, size_t size, i64 version, const Find& find) : payload(data, size, version) {
    for (const package::Json* described : payload.file.methods()) {
      const std::string suffix = methods.empty() ? "" : "." + std::to_string(methods.size());
      methods.emplace_back(find(payload.model_id() + suffix), *described, payload.file, initial_state);
    }
  }

  LoadedMethod& named(const char* name) {
    for (LoadedMethod& each : methods)
      if (each.name == name) return each;
    fail(LB_RUNTIME_ERROR, "its payload has no method '%.64s'", name);
  }

  const Payload payload;
  std::vector<package::InitialState> initial_state;
  std::deque<LoadedMethod> methods;
};

struct LoadedContext {
  LoadedContext(executorch::runtime::FreeableBuffer&& bytes, std::shared_ptr<LoadedModel> model)
      : bytes(std::move(bytes)), model(std::move(model)), context(this->model->initial_state) {}

  executorch::runtime::FreeableBuffer bytes;  // the payload's, unless ExecuTorch holds them for the method
  std::shared_ptr<LoadedModel> model;
  package::Context context;
};

// Hands out one T for each key, for as long as anyone holds it.
template <class Key, class T>
class WeakMap {
 public:
  template <class Make>
  std::shared_ptr<T> get(const Key& key, const Make& make) {
    const Lock lock(mutex_);
    for (auto each = held_.begin(); each != held_.end();) each = each->second.expired() ? held_.erase(each) : ++each;
    std::shared_ptr<T> found = held_[key].lock();
    if (!found) held_[key] = found = make();
    return found;
  }

 private:
  Mutex mutex_;
  std::map<Key, std::weak_ptr<T>> held_;
};

}  // namespace lb::delegate
