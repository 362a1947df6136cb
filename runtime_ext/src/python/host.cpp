// The Python extension that runs compiled programs on PyTorch tensors. It links to neither PyTorch
// nor a program: it reaches the one through Python objects, and the other through the C ABI.
#include "python/host_functions.h"
#include "python/torch_call.h"

namespace {

struct GraphCall : Call {
  PyObject* fallbacks;
  void* const mark = wanted_marks();
};

lb_status fallback(lb_host* host, int32_t index, const lb_value* arguments, int32_t argument_count,
                   lb_value* results, int32_t result_count) {
  return Call::with_gil(host, [&](Call& self) {
    PyObject* function = PyTuple_GET_ITEM(static_cast<GraphCall&>(self).fallbacks, index);
    const Reference returned(call(function, Reference(list_of(arguments, argument_count))));
    for (int n = 0; n < result_count; ++n)
      self.keep(Reference(PySequence_GetItem(returned, n)), kLayout, results[n]);
  });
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
    return PyErr_Format(PyExc_TypeError, "a compiled program got %zd arguments, which is not its number",
                        given_count);

  const Reference storage(PyBytes_FromStringAndSize(
      nullptr, sizeof(lb_value) * (program.input_count + program.output_count + 1)));
  lb_value* inputs = reinterpret_cast<lb_value*>(PyBytes_AS_STRING((PyObject*)storage));
  lb_value* outputs = inputs + program.input_count;
  for (Py_ssize_t n = 0; n < program.input_count; ++n) {
    PyObject* input = n < given_count ? PyTuple_GET_ITEM((PyObject*)given, n)
                                      : PyTuple_GET_ITEM(loaded.constants, n - given_count);
    from_python(input, Need(PyBytes_AS_STRING(loaded.needs)[n]), inputs[n]);
  }

  GraphCall host;
  host.fallback = fallback, host.fallbacks = loaded.fallbacks;
  host.find_symbol = [](lb_host* self, const char* name) {
    if (strcmp(name, "lb_mark") == 0) return static_cast<GraphCall*>(self)->mark;
    void* own = find_host_function(name);
    return own ? own : torch_libraries::find_symbol(name);
  };

  host.thread_state = PyEval_SaveThread();
  const lb_status status = program.run(loaded.instance, &host, inputs, outputs);
  PyEval_RestoreThread(host.thread_state);

  return status == LB_OK ? list_of(outputs, program.output_count) : set_error(status, host.message);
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
  if (!PyArg_ParseTuple(arguments, "ySO!O!", &path, &needs, &PyTuple_Type, &constants, &PyTuple_Type,
                        &fallbacks))
    return nullptr;
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  auto* program = library ? static_cast<const lb_program*>(dlsym(library, "latebind_program")) : nullptr;
  if (!program) return PyErr_Format(PyExc_OSError, "cannot load a compiled program: %s", dlerror());
  if (program->abi_version != LB_ABI_VERSION || program->input_count != PyBytes_GET_SIZE(needs))
    return PyErr_Format(PyExc_OSError, "%s was not compiled for this host", path);
  auto* loaded =
      new Loaded{program, program->create(), Py_NewRef(needs), Py_NewRef(constants), Py_NewRef(fallbacks)};
  PyObject* capsule = PyCapsule_New(loaded, nullptr, unload);
  static PyMethodDef method{"run", run, METH_O, "Runs the program on a sequence of arguments."};
  PyObject* function = capsule ? PyCFunction_New(&method, capsule) : nullptr;
  Py_XDECREF(capsule);
  return function;
}

PyObject* configure(PyObject*, PyObject* arguments) {
  const char *libtorch, *xnnpack;
  PyObject *dtypes, *allocate, *window, *thread_count, *for_marks;
  if (!PyArg_ParseTuple(arguments, "O!OOOOzz", &PyTuple_Type, &dtypes, &allocate, &window, &thread_count,
                        &for_marks, &libtorch, &xnnpack))
    return nullptr;
  Py_INCREF(arguments);  // keeps all of the above
  use_torch(dtypes, allocate, window, thread_count);
  use_marks(for_marks);
  torch_libraries::open(libtorch, xnnpack);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS,
     "configure(dtypes, allocate, window, thread_count, marks, libtorch, xnnpack)"},
    {"load", load, METH_VARARGS, "load(path, needs, constants, fallbacks) -> the program as a function"},
    {}};
PyModuleDef module{PyModuleDef_HEAD_INIT, "latebind_host", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* PyInit_latebind_host() {
  return PyModule_Create(&module);
}
