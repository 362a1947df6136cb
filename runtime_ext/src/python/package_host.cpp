// Runs a package on PyTorch tensors. Each package carries a build of this, so that loading needs no compiler.
// Later releases therefore go on calling the two exported functions as they are here.
#define Py_LIMITED_API 0x030B0000
#include "python/torch_call.h"
// Python.h must come first.
#include "package/loaded_code.h"
#include "package/package.h"
#include "python/host_functions.h"

namespace {

using lb::package::Context;
using lb::package::Input;
using lb::package::Package;

// Set once, by configure().
struct {
  PyObject *tensor_type, *resolve;
  PyObject *dtype, *is_cpu, *is_neg, *is_conj, *storage, *storage_offset, *nbytes;  // attribute names
} torch;

void configure(PyObject* helpers) {
  const auto helper = [&](const char* name) {
    return Reference(PyMapping_GetItemString(helpers, name)).release();
  };
  const auto name = PyUnicode_InternFromString;
  use_torch(helper("dtypes"), helper("allocate"), helper("window"), helper("thread_count"));
  if (PyMapping_HasKeyString(helpers, "marks")) use_marks(helper("marks"));
  torch_libraries::open(PyBytes_AsString(helper("libtorch")), nullptr);
  torch = {helper("tensor_type"), helper("resolve"),       name("dtype"),          name("is_cpu"), name("is_neg"),
           name("is_conj"),       name("untyped_storage"), name("storage_offset"), name("nbytes")};
}

struct Loaded {
  Reference memory;  // holds the file
  Package package;
};

struct OwnedContext {
  Reference owner;  // holds the package
  Package& package;
  Context context{package.initial_state()};
};

struct BoundMethod {
  Reference owner;  // holds the context
  OwnedContext& owned;
  lb::package::Method& method;
};

template <class T>
T& held_by(PyObject* capsule) {
  return *static_cast<T*>(PyCapsule_GetPointer(capsule, nullptr));
}

template <class T>
PyObject* capsule_for(T* made) {
  std::unique_ptr<T> held(made);
  Reference capsule(PyCapsule_New(made, nullptr, [](PyObject* capsule) { delete &held_by<T>(capsule); }));
  held.release();
  return capsule.release();
}

struct PackageCall : Call {
  explicit PackageCall(OwnedContext& running) : owned(running), cancellation(running.context) {
    fallback = nullptr;
    find_symbol = [](lb_host* host, const char* name) {
      if (strcmp(name, "lb_mark") == 0) return static_cast<PackageCall*>(host)->mark;
      OwnedContext& owned = static_cast<PackageCall*>(host)->owned;
      void* own = strcmp(name, "lb_poll") == 0 ? reinterpret_cast<void*>(poll) : find_host_function(name);
      return own ? own : owned.package.find_symbol(owned.context, name);
    };
  }

  static lb_status poll(lb_host* host) {
    const lb_status status = static_cast<PackageCall*>(host)->cancellation.poll();
    return status ? status : poll_signals(host);
  }

  OwnedContext& owned;
  lb::package::Cancellation cancellation;
  void* const mark = wanted_marks();
};

// Reads a tensor if it has the input's dtype, and memory that says all that there is to it. This is
// `is_plain` of dense.py, and leaves every other tensor to `resolve`.
bool read_plain_tensor(PyObject* object, const Input& input, lb_value& value) try {
  const auto has = [&](PyObject* name, PyObject* wanted) {
    return Reference(PyObject_GetAttr(object, name)) == wanted;
  };
  const auto is = [&](PyObject* name) { return Reference(call_method(object, name)) == Py_True; };
  const auto number = [](PyObject* owner, PyObject* name) {
    return PyLong_AsSize_t(Reference(call_method(owner, name)));
  };
  if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != torch.tensor_type ||
      !has(torch.dtype, PyTuple_GetItem(python.dtypes, input.dtype)) || !has(torch.is_cpu, Py_True) ||
      is(torch.is_neg) || (input.dtype >= LB_COMPLEX64 && is(torch.is_conj)))
    return false;
  from_python(object, kLayout, value);
  if (lb::package::byte_count(value) == 0) return true;
  const lb::package::Span span = lb::package::span_of(value);
  const size_t start = number(object, torch.storage_offset) * lb::package::kDtypes[input.dtype].size;
  return span.begin > start &&
         start + (span.end - span.begin) <= number(Reference(call_method(object, torch.storage)), torch.nbytes);
} catch (PythonError) {
  // A sparse, nested or batched tensor has no data pointer or no sizes.
  if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) throw;
  PyErr_Clear();
  return false;
}

void read_argument(Call& host, PyObject* object, const Input& input, lb_value& value) {
  value.dtype = input.dtype;
  if (input.is_integer && PyLong_CheckExact(object)) return from_python(object, kLayout, value);
  if (!input.is_integer && read_plain_tensor(object, input, value)) return;
  PyObject* dtype = input.is_integer ? Py_None : PyTuple_GetItem(python.dtypes, input.dtype);
  const Reference name(PyUnicode_FromString(input.name.c_str()));
  host.keep(Reference(call(torch.resolve, object, name, dtype, input.is_mutated ? Py_True : Py_False)),
            kLayout, value);
}

struct WithoutGil {
  explicit WithoutGil(Call& running) : call(running) { call.thread_state = PyEval_SaveThread(); }
  ~WithoutGil() { PyEval_RestoreThread(call.thread_state); }
  Call& call;
};

template <class Body>
PyObject* guarded(const Body& body) {
  try {
    try {
      return body();
    } catch (const lb::Error& error) {
      return set_error(error.status, error.message);
    }
  } catch (PythonError) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* run(PyObject* capsule, PyObject* arguments) {
  return guarded([&] {
    BoundMethod& bound = held_by<BoundMethod>(capsule);
    const lb::package::Signature& signature = bound.method.signature;
    const size_t count = signature.inputs.size();
    if (size_t(PyTuple_Size(arguments)) != count)
      return PyErr_Format(PyExc_TypeError, "expected %zu inputs, but got %zd", count,
                          PyTuple_Size(arguments));

    PackageCall host(bound.owned);
    const lb::Scratch<lb_value> values(&host, count + signature.outputs.size());
    for (size_t n = 0; n < count; ++n)
      read_argument(host, PyTuple_GetItem(arguments, n), signature.inputs[n], values[n]);
    signature.check(values);
    {
      const WithoutGil unlocked(host);
      bound.method.run(bound.owned.context, &host, values, values + count, [] {});
    }
    return list_of(values + count, int(signature.outputs.size()));
  });
}

PyObject* reset(PyObject* capsule, PyObject*) {
  Context& context = held_by<OwnedContext>(capsule).context;
  PyThreadState* const thread = PyEval_SaveThread();  // The call that it waits for may need the GIL.
  context.reset();
  PyEval_RestoreThread(thread);
  return Py_NewRef(Py_None);
}

PyObject* cancel(PyObject* capsule, PyObject*) {
  held_by<OwnedContext>(capsule).context.cancel();
  return Py_NewRef(Py_None);
}

PyObject* new_context(PyObject* capsule, PyObject*) {
  static PyMethodDef running{"run", run, METH_VARARGS, nullptr}, resetting{"reset", reset, METH_NOARGS, nullptr},
      cancelling{"cancel", cancel, METH_NOARGS, nullptr};
  return guarded([&] {
    Package& package = held_by<Loaded>(capsule).package;
    const Reference context(capsule_for(new OwnedContext{Reference(Py_NewRef(capsule)), package}));
    const Reference methods(PyList_New(0));
    for (size_t n = 0; n < package.names().size(); ++n) {
      const Reference bound(capsule_for(
          new BoundMethod{Reference(Py_NewRef(context)), held_by<OwnedContext>(context), package.method(n)}));
      if (PyList_Append(methods, Reference(PyCFunction_New(&running, bound)))) throw PythonError{};
    }
    return Py_BuildValue("ONN", static_cast<PyObject*>(methods), PyCFunction_New(&resetting, context),
                         PyCFunction_New(&cancelling, context));
  });
}

}  // namespace

// `memory` owns the checked file. Returns a function that makes a context, and the CPU level of the code.
// A context is a list of methods, then `reset` and `cancel`. A method takes its inputs, and lists its outputs.
extern "C" __attribute__((visibility("default"))) PyObject* latebind_open_contexts(PyObject* memory, char* file,
                                                                                   size_t size, PyObject* helpers) {
  return guarded([&] {
    if (!torch.resolve) configure(helpers);
    const Reference capsule(capsule_for(new Loaded{Reference(Py_NewRef(memory)), Package({file, size})}));
    static PyMethodDef method{"new_context", new_context, METH_NOARGS, nullptr};
    return Py_BuildValue("Ns", PyCFunction_New(&method, capsule), held_by<Loaded>(capsule).package.level().c_str());
  });
}

// What the first release calls. It gives the first method of one context, and the level.
extern "C" __attribute__((visibility("default"))) PyObject* latebind_open(PyObject* memory, char* file,
                                                                          size_t size, PyObject* helpers) {
  return guarded([&] {
    const Reference opened(latebind_open_contexts(memory, file, size, helpers));
    const Reference context(PyObject_CallNoArgs(PyTuple_GetItem(opened, 0)));
    return PyTuple_Pack(2, PyList_GetItem(PyTuple_GetItem(context, 0), 0), PyTuple_GetItem(opened, 1));
  });
}
