// Runs a package on PyTorch tensors. Each package carries a build of this, so that loading needs no compiler.
// Later releases therefore go on calling `latebind_open` as it is here.
#define Py_LIMITED_API 0x030B0000
#include "python/torch_call.h"
// Python.h must come first.
#include "package/package.h"
#include "python/host_functions.h"

namespace {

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
  torch_libraries::open(PyBytes_AsString(helper("libtorch")), nullptr);
  torch = {helper("tensor_type"), helper("resolve"),       name("dtype"),          name("is_cpu"), name("is_neg"),
           name("is_conj"),       name("untyped_storage"), name("storage_offset"), name("nbytes")};
}

struct Loaded {
  Reference memory;  // holds the file
  Package package;
};

struct PackageCall : Call {
  explicit PackageCall(Package& running) : package(running) {
    fallback = nullptr;
    find_symbol = [](lb_host* host, const char* name) {
      void* own = find_host_function(name);
      return own ? own : static_cast<PackageCall*>(host)->package.find_symbol(name);
    };
  }
  Package& package;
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
    Package& package = static_cast<Loaded*>(PyCapsule_GetPointer(capsule, nullptr))->package;
    const lb::package::Signature& signature = package.instance().signature;
    const size_t count = signature.inputs.size();
    if (size_t(PyTuple_Size(arguments)) != count)
      return PyErr_Format(PyExc_TypeError, "expected %zu inputs, but got %zd", count,
                          PyTuple_Size(arguments));

    PackageCall host(package);
    const lb::Scratch<lb_value> values(&host, count + signature.outputs.size());
    for (size_t n = 0; n < count; ++n)
      read_argument(host, PyTuple_GetItem(arguments, n), signature.inputs[n], values[n]);
    signature.check(values);
    {
      const WithoutGil unlocked(host);
      package.instance().run(&host, values, values + count, [] {});
    }
    return list_of(values + count, int(signature.outputs.size()));
  });
}

void unload(PyObject* capsule) { delete static_cast<Loaded*>(PyCapsule_GetPointer(capsule, nullptr)); }

}  // namespace

// `memory` owns the checked file. Returns a function from the signature's inputs to a list of its outputs,
// and the CPU level of the code that it runs.
extern "C" __attribute__((visibility("default"))) PyObject* latebind_open(PyObject* memory, char* file,
                                                                          size_t size, PyObject* helpers) {
  return guarded([&] {
    if (!torch.resolve) configure(helpers);
    std::unique_ptr<Loaded> loaded(new Loaded{Reference(Py_NewRef(memory)), Package({file, size})});
    const Reference capsule(PyCapsule_New(loaded.get(), nullptr, unload));
    const char* level = loaded.release()->package.level().c_str();
    static PyMethodDef method{"run", run, METH_VARARGS, "Runs the package on the inputs of its signature."};
    return Py_BuildValue("Ns", PyCFunction_New(&method, capsule), level);
  });
}
