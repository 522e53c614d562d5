// Loads PTX and launches it through the CUDA driver, on libtorch's current stream. The driver is found at run time,
// so that the binary also starts on a machine that has none.
#include "bridge.h"

#ifdef USE_C10D_NCCL
#include <c10/cuda/CUDAStream.h>
#include <cuda.h>
#include <dlfcn.h>

#include <vector>

namespace {

void* driver_symbol(const char* name) {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = driver ? dlsym(driver, name) : nullptr;
  TORCH_CHECK(symbol, "cannot find ", name, " in the CUDA driver");
  return symbol;
}

// The second macro lets cuda.h give a name its version, as in cuCtxPushCurrent_v2.
#define QUOTED(name) #name
#define DRIVER(name)                                                                  \
  [] {                                                                                \
    static auto found = reinterpret_cast<decltype(&name)>(driver_symbol(QUOTED(name))); \
    return found;                                                                     \
  }()

void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* message = "unknown error";
  DRIVER(cuGetErrorString)(result, &message);
  TORCH_CHECK(false, "the CUDA driver says: ", message ? message : "unknown error");
}

// libtorch makes a GPU's context current only for the length of its own calls.
struct Current {
  explicit Current(CUcontext context) { check(DRIVER(cuCtxPushCurrent)(context)); }
  ~Current() {
    CUcontext popped;
    DRIVER(cuCtxPopCurrent)(&popped);
  }
};

}  // namespace

struct Function {
  int8_t gpu;
  uint32_t shared_bytes;
  CUcontext context;
  CUfunction function;
};
#else
struct Function {};
#endif

extern "C" {

// `attribute` is one of the driver's CUdevice_attribute.
Error stagger_gpu_attribute(int8_t gpu, int32_t attribute, int32_t* value) {
  return WITH_CUDA({
    CUdevice device;
    check(DRIVER(cuInit)(0));
    check(DRIVER(cuDeviceGet)(&device, gpu));
    check(DRIVER(cuDeviceGetAttribute)(value, static_cast<CUdevice_attribute>(attribute), device));
  });
}

// The function, its module and its hold on the context last as long as the process.
Error stagger_function_load(int8_t gpu, const char* ptx, const char* name, uint32_t shared_bytes, Function** out) {
  return WITH_CUDA({
    Function made{gpu, shared_bytes, nullptr, nullptr};
    CUdevice device;
    check(DRIVER(cuDeviceGet)(&device, gpu));
    check(DRIVER(cuDevicePrimaryCtxRetain)(&made.context, device));
    Current current(made.context);
    CUmodule module;
    check(DRIVER(cuModuleLoadData)(&module, ptx));
    check(DRIVER(cuModuleGetFunction)(&made.function, module, name));
    check(DRIVER(cuFuncSetAttribute)(made.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
    *out = new Function(made);
  });
}

// The driver reads as many bytes of each value as its parameter has, which on these hosts are the low ones.
Error stagger_function_launch(const Function* function, const uint32_t* grid, uint32_t threads, const uint64_t* values,
                              size_t count) {
  return WITH_CUDA({
    std::vector<void*> pointers(count);
    for (size_t index = 0; index < count; ++index) pointers[index] = const_cast<uint64_t*>(values + index);
    const auto stream = c10::cuda::getCurrentCUDAStream(function->gpu).stream();
    Current current(function->context);
    check(DRIVER(cuLaunchKernel)(function->function, grid[0], grid[1], grid[2], threads, 1, 1, function->shared_bytes,
                                 stream, pointers.data(), nullptr));
  });
}

}  // extern "C"
