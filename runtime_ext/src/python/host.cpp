// The Python extension that runs compiled programs on PyTorch tensors. It links to neither PyTorch
// nor a program: it reaches the one through Python objects, and the other through the C ABI.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "latebind/abi.h"
#include "scratch_pool.h"
#include "torch_libraries.h"

namespace {

// Set once, by configure().
struct {
  PyObject *dtypes, *allocate, *window, *thread_count;
  PyObject *data_ptr, *size, *stride;  // method names
} python;

thread_local ScratchPool scratch_pool;

// Thrown once a Python exception is set.
struct PythonError {};

class Reference {
 public:
  explicit Reference(PyObject* object) : object_(object) {
    if (!object) throw PythonError{};
  }
  Reference(const Reference&) = delete;
  ~Reference() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* release() {
    PyObject* object = object_;
    object_ = nullptr;
    return object;
  }

 private:
  PyObject* object_;
};

template <class... Arguments>
PyObject* call(PyObject* function, Arguments&&... arguments) {
  PyObject* listed[] = {nullptr, arguments...};
  return PyObject_Vectorcall(function, listed + 1, sizeof...(arguments), nullptr);
}

PyObject* tuple_of(const int64_t* numbers, int count) {
  Reference tuple(PyTuple_New(count));
  for (int n = 0; n < count; ++n) PyTuple_SET_ITEM((PyObject*)tuple, n, Reference(PyLong_FromLongLong(numbers[n])).release());
  return tuple.release();
}

int read_numbers(PyObject* tensor, PyObject* method, int64_t* numbers) {
  const Reference result(PyObject_CallMethodNoArgs(tensor, method));
  PyObject* tuple = result;
  const int count = int(PyTuple_GET_SIZE(tuple));
  if (count > LB_MAX_RANK) {
    PyErr_Format(PyExc_RuntimeError, "latebind takes tensors of up to %d dimensions, not %d", LB_MAX_RANK, count);
    throw PythonError{};
  }
  for (int n = 0; n < count; ++n) numbers[n] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, n));
  return count;
}

// How much of an argument the program needs. Reading less makes a call cheaper.
enum Need : char { kNothing = '-', kData = 'd', kLayout = 'l' };

void from_python(PyObject* object, Need need, lb_value& value) {
  value.owner = object, value.offset = 0, value.is_whole = true;
  if (need == kNothing) {
    value.data = nullptr;
  } else if (PyLong_Check(object) || PyFloat_Check(object)) {
    if (PyFloat_Check(object)) value.real = PyFloat_AsDouble(object);
    else if ((value.integer = PyLong_AsLongLong(object)) == -1 && PyErr_Occurred()) throw PythonError{};
    value.data = &value.integer, value.rank = -1;
  } else {
    value.data = PyLong_AsVoidPtr(Reference(PyObject_CallMethodNoArgs(object, python.data_ptr)));
    if (need != kLayout) return;
    value.rank = read_numbers(object, python.size, value.sizes);
    read_numbers(object, python.stride, value.strides);
  }
}

PyObject* to_python(const lb_value& value) {
  if (value.rank < 0) {
    if (value.dtype == LB_FLOAT64) return PyFloat_FromDouble(value.real);
    return value.dtype == LB_BOOL ? PyBool_FromLong(value.integer) : PyLong_FromLongLong(value.integer);
  }
  PyObject* owner = static_cast<PyObject*>(value.owner);
  if (value.is_whole) return Py_NewRef(owner);
  return call(python.window, owner, PyTuple_GET_ITEM(python.dtypes, value.dtype),
              Reference(tuple_of(value.sizes, value.rank)), Reference(tuple_of(value.strides, value.rank)),
              Reference(PyLong_FromLongLong(value.offset)));
}

PyObject* list_of(const lb_value* values, int count) {
  Reference list(PyList_New(count));
  for (int n = 0; n < count; ++n) PyList_SET_ITEM((PyObject*)list, n, Reference(to_python(values[n])).release());
  return list.release();
}

// One call of a program. It runs without the GIL, and its callbacks take the GIL back.
struct Call : lb_host {
  PyObject* fallbacks;
  PyObject* tensors;  // a list that keeps the call's tensors alive
  PyThreadState* thread_state;
  static constexpr int kMostReleased = 32;
  void* released[kMostReleased];  // dropped when the GIL is next held
  int released_count;

  void drop_released() {
    while (released_count) {
      void* owner = released[--released_count];
      Py_ssize_t n = PyList_GET_SIZE(tensors) - 1;
      while (PyList_GET_ITEM(tensors, n) != owner) --n;
      PyList_SetSlice(tensors, n, n + 1, nullptr);
    }
  }

  void keep(PyObject* tensor, Need need, lb_value& value) {
    if (PyList_Append(tensors, tensor)) throw PythonError{};
    from_python(tensor, need, value);
  }

  template <class Body>
  static lb_status with_gil(lb_host* host, Body body) {
    Call& self = *static_cast<Call*>(host);
    lb_status status = LB_OK;
    PyEval_RestoreThread(self.thread_state);
    self.drop_released();
    try {
      body(self);
    } catch (PythonError) {
      status = LB_HOST_ERROR;
    }
    self.thread_state = PyEval_SaveThread();
    return status;
  }
};

lb_status allocate_tensor(lb_host* host, lb_value* tensor) {
  return Call::with_gil(host, [&](Call& self) {
    const Reference sizes(tuple_of(tensor->sizes, tensor->rank)), strides(tuple_of(tensor->strides, tensor->rank));
    self.keep(Reference(call(python.allocate, sizes, strides, PyTuple_GET_ITEM(python.dtypes, tensor->dtype))),
              kData, *tensor);
  });
}

void release_tensor(lb_host* host, void* owner) {
  Call& self = *static_cast<Call*>(host);
  if (self.released_count == Call::kMostReleased) Call::with_gil(host, [](Call&) {});
  self.released[self.released_count++] = owner;
}

lb_status fallback(lb_host* host, int32_t index, const lb_value* arguments, int32_t argument_count,
                   lb_value* results, int32_t result_count) {
  return Call::with_gil(host, [&](Call& self) {
    const Reference returned(call(PyTuple_GET_ITEM(self.fallbacks, index), Reference(list_of(arguments, argument_count))));
    for (int n = 0; n < result_count; ++n)
      self.keep(Reference(PySequence_GetItem(returned, n)), kLayout, results[n]);
  });
}

PyObject* exception_for(lb_status status) {
  switch (status) {
    case LB_INDEX_ERROR: return PyExc_IndexError;
    case LB_VALUE_ERROR: return PyExc_ValueError;
    case LB_ZERO_DIVISION: return PyExc_ZeroDivisionError;
    default: return PyExc_RuntimeError;
  }
}

// A program with its instance. Its library is never closed, since other programs may share it.
struct Loaded {
  const lb_program* program;
  void* instance;
  PyObject *needs, *constants, *fallbacks;
};

PyObject* run_loaded(const Loaded& loaded, PyObject* arguments) {
  const lb_program& program = *loaded.program;
  const Reference given(PySequence_Tuple(arguments));
  const Py_ssize_t given_count = PyTuple_GET_SIZE((PyObject*)given);
  if (given_count + PyTuple_GET_SIZE(loaded.constants) != program.input_count)
    return PyErr_Format(PyExc_TypeError, "a compiled program got %zd arguments, which is not its number", given_count);

  const Reference storage(PyBytes_FromStringAndSize(nullptr, sizeof(lb_value) * (program.input_count + program.output_count + 1)));
  lb_value* inputs = reinterpret_cast<lb_value*>(PyBytes_AS_STRING((PyObject*)storage));
  lb_value* outputs = inputs + program.input_count;
  for (Py_ssize_t n = 0; n < program.input_count; ++n) {
    PyObject* input = n < given_count ? PyTuple_GET_ITEM((PyObject*)given, n) : PyTuple_GET_ITEM(loaded.constants, n - given_count);
    from_python(input, Need(PyBytes_AS_STRING(loaded.needs)[n]), inputs[n]);
  }

  const Reference tensors(PyList_New(0));
  Call host;
  host.threads = torch_libraries::has_threads() ? int32_t(PyLong_AsLong(Reference(call(python.thread_count)))) : 1;
  host.parallel = [](lb_host* self, int32_t count, void (*task)(void*, int32_t), void* closure) {
    if (self->threads > 1) return torch_libraries::run_on_team(self->threads, count, task, closure);
    for (int32_t n = 0; n < count; ++n) task(closure, n);
  };
  host.allocate_scratch = [](lb_host*, size_t bytes) { return scratch_pool.allocate(bytes); };
  host.free_scratch = [](lb_host*, void* block) { scratch_pool.release(block); };
  host.allocate_tensor = allocate_tensor, host.release_tensor = release_tensor, host.fallback = fallback;
  host.find_symbol = [](lb_host*, const char* name) { return torch_libraries::find_symbol(name); };
  host.fallbacks = loaded.fallbacks, host.tensors = tensors, host.released_count = 0;

  host.thread_state = PyEval_SaveThread();
  const lb_status status = program.run(loaded.instance, &host, inputs, outputs);
  PyEval_RestoreThread(host.thread_state);

  if (status == LB_OK) return list_of(outputs, program.output_count);
  if (status != LB_HOST_ERROR)  // The message may have been cut in the middle of a character.
    PyErr_SetObject(exception_for(status), Reference(PyUnicode_DecodeUTF8(host.message, strlen(host.message), "replace")));
  return nullptr;
}

PyObject* run(PyObject* capsule, PyObject* arguments) {
  try {
    return run_loaded(*static_cast<Loaded*>(PyCapsule_GetPointer(capsule, nullptr)), arguments);
  } catch (PythonError) {
    return nullptr;
  }
}

void unload(PyObject* capsule) {
  Loaded* loaded = static_cast<Loaded*>(PyCapsule_GetPointer(capsule, nullptr));
  loaded->program->destroy(loaded->instance);
  Py_DECREF(loaded->needs), Py_DECREF(loaded->constants), Py_DECREF(loaded->fallbacks);
  delete loaded;
}

PyObject* load(PyObject*, PyObject* arguments) {
  const char* path;
  PyObject *needs, *constants, *fallbacks;
  if (!PyArg_ParseTuple(arguments, "ySO!O!", &path, &needs, &PyTuple_Type, &constants, &PyTuple_Type, &fallbacks))
    return nullptr;
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  auto* program = library ? static_cast<const lb_program*>(dlsym(library, "latebind_program")) : nullptr;
  if (!program) return PyErr_Format(PyExc_OSError, "cannot load a compiled program: %s", dlerror());
  if (program->abi_version != LB_ABI_VERSION || program->input_count != PyBytes_GET_SIZE(needs))
    return PyErr_Format(PyExc_OSError, "%s was not compiled for this host", path);
  auto* loaded = new Loaded{program, program->create(), Py_NewRef(needs), Py_NewRef(constants), Py_NewRef(fallbacks)};
  PyObject* capsule = PyCapsule_New(loaded, nullptr, unload);
  static PyMethodDef method{"run", run, METH_O, "Runs the program on a sequence of arguments."};
  PyObject* function = capsule ? PyCFunction_New(&method, capsule) : nullptr;
  Py_XDECREF(capsule);
  return function;
}

PyObject* configure(PyObject*, PyObject* arguments) {
  const char *libtorch, *xnnpack;
  if (!PyArg_ParseTuple(arguments, "O!OOOzz", &PyTuple_Type, &python.dtypes, &python.allocate, &python.window,
                        &python.thread_count, &libtorch, &xnnpack))
    return nullptr;
  Py_INCREF(arguments);  // keeps all of the above
  python.data_ptr = PyUnicode_InternFromString("data_ptr");
  python.size = PyUnicode_InternFromString("size");
  python.stride = PyUnicode_InternFromString("stride");
  torch_libraries::open(libtorch, xnnpack);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, "configure(dtypes, allocate, window, thread_count, libtorch, xnnpack)"},
    {"load", load, METH_VARARGS, "load(path, needs, constants, fallbacks) -> the program as a function"},
    {}};
PyModuleDef module{PyModuleDef_HEAD_INIT, "latebind_host", nullptr, -1, methods};

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* PyInit_latebind_host() {
  return PyModule_Create(&module);
}
