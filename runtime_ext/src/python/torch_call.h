// A call of a program on PyTorch's tensors and threads, for both Python hosts. A package carries its host
// to other versions of Python, so this keeps to the stable ABI.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "latebind/abi.h"
#include "latebind/program/scratch_pool.h"
#include "package/poll_timer.h"
#include "python/torch_libraries.h"

// Python 3.11 exports these, and they are stable from 3.12.
extern "C" {
PyAPI_FUNC(PyObject*) PyObject_Vectorcall(PyObject*, PyObject* const*, size_t, PyObject*);
PyAPI_FUNC(PyObject*) PyObject_VectorcallMethod(PyObject*, PyObject* const*, size_t, PyObject*);
}

namespace {

// Set once, by use_torch().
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

PyObject* call_method(PyObject* object, PyObject* name) {
  return PyObject_VectorcallMethod(name, &object, 1, nullptr);
}

PyObject* tuple_of(const int64_t* numbers, int count) {
  Reference tuple(PyTuple_New(count));
  for (int n = 0; n < count; ++n)
    PyTuple_SetItem(tuple, n, Reference(PyLong_FromLongLong(numbers[n])).release());
  return tuple.release();
}

int read_numbers(PyObject* tensor, PyObject* method, int64_t* numbers) {
  const Reference result(call_method(tensor, method));
  PyObject* tuple = result;
  const int count = int(PyTuple_Size(tuple));
  if (count > LB_MAX_RANK) {
    PyErr_Format(PyExc_RuntimeError, "latebind takes tensors of up to %d dimensions, not %d", LB_MAX_RANK,
                 count);
    throw PythonError{};
  }
  for (int n = 0; n < count; ++n) numbers[n] = PyLong_AsLongLong(PyTuple_GetItem(tuple, n));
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
    value.data = PyLong_AsVoidPtr(Reference(call_method(object, python.data_ptr)));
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
  return call(python.window, owner, PyTuple_GetItem(python.dtypes, value.dtype),
              Reference(tuple_of(value.sizes, value.rank)), Reference(tuple_of(value.strides, value.rank)),
              Reference(PyLong_FromLongLong(value.offset)));
}

PyObject* list_of(const lb_value* values, int count) {
  Reference list(PyList_New(count));
  for (int n = 0; n < count; ++n) PyList_SetItem(list, n, Reference(to_python(values[n])).release());
  return list.release();
}

// One call of a program. It runs without the GIL, and its callbacks take the GIL back.
struct Call : lb_host {
  Call();

  const Reference tensors{PyList_New(0)};  // keeps the call's tensors alive
  PyThreadState* thread_state;
  lb::PollTimer polls;
  static constexpr int kMostReleased = 32;
  void* released[kMostReleased];  // dropped when the GIL is next held
  int released_count = 0;

  void drop_released() {
    while (released_count) {
      void* owner = released[--released_count];
      Py_ssize_t n = PyList_Size(tensors) - 1;
      while (PyList_GetItem(tensors, n) != owner) --n;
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

lb_status allocate_torch_tensor(lb_host* host, lb_value* tensor) {
  return Call::with_gil(host, [&](Call& self) {
    const Reference sizes(tuple_of(tensor->sizes, tensor->rank)),
        strides(tuple_of(tensor->strides, tensor->rank));
    self.keep(Reference(call(python.allocate, sizes, strides, PyTuple_GetItem(python.dtypes, tensor->dtype))),
              kData, *tensor);
  });
}

void release_torch_tensor(lb_host* host, void* owner) {
  Call& self = *static_cast<Call*>(host);
  if (self.released_count == Call::kMostReleased) Call::with_gil(host, [](Call&) {});
  self.released[self.released_count++] = owner;
}

// Each host adds `fallback` and `find_symbol`.
Call::Call() {
  threads = torch_libraries::has_threads() ? int32_t(PyLong_AsLong(Reference(call(python.thread_count)))) : 1;
  parallel = [](lb_host* self, int32_t count, void (*task)(void*, int32_t), void* closure) {
    if (self->threads > 1) return torch_libraries::run_on_team(self->threads, count, task, closure);
    for (int32_t n = 0; n < count; ++n) task(closure, n);
  };
  allocate_scratch = [](lb_host*, size_t bytes) { return scratch_pool.allocate(bytes); };
  free_scratch = [](lb_host*, void* block) { scratch_pool.release(block); };
  allocate_tensor = allocate_torch_tensor, release_tensor = release_torch_tensor;
}

PyObject* exception_for(lb_status status) {
  switch (status) {
    case LB_INDEX_ERROR: return PyExc_IndexError;
    case LB_VALUE_ERROR: return PyExc_ValueError;
    case LB_ZERO_DIVISION: return PyExc_ZeroDivisionError;
    case LB_OVERFLOW_ERROR: return PyExc_OverflowError;
    case LB_LINALG_ERROR: {
      PyObject* const linalg = PyDict_GetItemString(PyImport_GetModuleDict(), "torch.linalg");
      PyObject* const kind = linalg ? PyDict_GetItemString(PyModule_GetDict(linalg), "LinAlgError") : nullptr;
      return kind ? kind : PyExc_RuntimeError;
    }
    default: return PyExc_RuntimeError;
  }
}

// LB_HOST_ERROR means that the exception is set already. A message may end in the middle of a character.
PyObject* set_error(lb_status status, const char* message) {
  if (status != LB_HOST_ERROR)
    PyErr_SetObject(exception_for(status),
                    Reference(PyUnicode_DecodeUTF8(message, strlen(message), "replace")));
  return nullptr;
}

// The caller keeps these objects alive for good.
void use_torch(PyObject* dtypes, PyObject* allocate, PyObject* window, PyObject* thread_count) {
  python = {dtypes, allocate, window, thread_count, PyUnicode_InternFromString("data_ptr"),
            PyUnicode_InternFromString("size"), PyUnicode_InternFromString("stride")};
}

}  // namespace
