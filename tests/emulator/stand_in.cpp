// The stand-in libamdhip64.so. It exports HIP's functions, and hands each call to runtime.py in the Python
// process that loaded it. Every argument crosses as a 64-bit integer.

using size_t = __SIZE_TYPE__;
using u64 = unsigned long long;
using Handle = void*;

extern "C" {
struct PyObject;
int PyGILState_Ensure();
void PyGILState_Release(int);
PyObject* PyImport_ImportModule(const char*);
PyObject* PyObject_CallMethod(PyObject*, const char*, const char*, ...);
long PyLong_AsLong(PyObject*);
void Py_DecRef(PyObject*);
void PyErr_Print();
}

constexpr int UNKNOWN_ERROR = 999;

template <class... Arguments>
static int forward(const char* name, Arguments... arguments) {
  const char format[] = {'s', ((void)arguments, 'K')..., 0};
  int lock = PyGILState_Ensure();
  PyObject* runtime = PyImport_ImportModule("tests.emulator.runtime");
  PyObject* result =
      runtime ? PyObject_CallMethod(runtime, "call", format, name, (u64)arguments...) : nullptr;
  int error = result ? PyLong_AsLong(result) : UNKNOWN_ERROR;
  if (!result) PyErr_Print();
  Py_DecRef(result);
  Py_DecRef(runtime);
  PyGILState_Release(lock);
  return error;
}

#define FORWARD(...)                                     \
  {                                                      \
    return forward(__func__ __VA_OPT__(, ) __VA_ARGS__); \
  }

// clang-format off
extern "C" {
int hipInit(unsigned flags) FORWARD(flags)
int hipRuntimeGetVersion(int* version) FORWARD(version)
int hipDriverGetVersion(int* version) FORWARD(version)
int hipGetLastError() FORWARD()
const char* hipGetErrorName(int error) { const char* name; forward("error_name", &name, error); return name; }
int hipGetDeviceCount(int* count) FORWARD(count)
int hipGetDevicePropertiesR0600(void* properties, int device) FORWARD(properties, device)
int hipSetDevice(int device) FORWARD(device)
int hipDeviceSynchronize() FORWARD()

int hipMemGetInfo(size_t* free, size_t* total) FORWARD(free, total)
int hipMalloc(void** pointer, size_t size) FORWARD(pointer, size)
int hipHostMalloc(void** pointer, size_t size, unsigned flags) FORWARD(pointer, size, flags)
int hipHostGetDevicePointer(void** pointer, void* host, unsigned flags) FORWARD(pointer, host, flags)
int hipFree(void* pointer) FORWARD(pointer)
int hipHostFree(void* pointer) FORWARD(pointer)
int hipMemcpyAsync(void* target, const void* source, size_t size, int kind, Handle stream)
    FORWARD(target, source, size, kind, stream)
int hipMemsetAsync(void* target, int value, size_t size, Handle stream) FORWARD(target, value, size, stream)

int hipStreamCreateWithFlags(Handle* stream, unsigned flags) FORWARD(stream, flags)
int hipStreamSynchronize(Handle stream) FORWARD(stream)
int hipStreamQuery(Handle stream) FORWARD(stream)
int hipStreamDestroy(Handle stream) FORWARD(stream)
int hipEventCreate(Handle* event) FORWARD(event)
int hipEventRecord(Handle event, Handle stream) FORWARD(event, stream)
int hipEventSynchronize(Handle event) FORWARD(event)
int hipStreamWaitEvent(Handle stream, Handle event, unsigned flags) FORWARD(stream, event, flags)
int hipEventElapsedTime(float* milliseconds, Handle start, Handle stop) FORWARD(milliseconds, start, stop)
int hipEventDestroy(Handle event) FORWARD(event)

int hipModuleLoadData(Handle* module, const void* image) FORWARD(module, image)
int hipModuleGetFunction(Handle* function, Handle module, const char* name) FORWARD(function, module, name)
int hipModuleUnload(Handle module) FORWARD(module)
int hipModuleLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned lds, Handle stream, void** parameters,
                          void** extra)
    FORWARD(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, lds, stream, parameters, extra)

int hipStreamBeginCapture(Handle stream, int mode) FORWARD(stream, mode)
int hipStreamEndCapture(Handle stream, Handle* graph) FORWARD(stream, graph)
int hipGraphInstantiateWithFlags(Handle* executable, Handle graph, u64 flags) FORWARD(executable, graph, flags)
int hipGraphLaunch(Handle executable, Handle stream) FORWARD(executable, stream)
int hipGraphDestroy(Handle graph) FORWARD(graph)
int hipGraphExecDestroy(Handle executable) FORWARD(executable)
}
