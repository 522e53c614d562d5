// What libtorch has and tch does not expose. src/bridge holds the Rust side of each function.
#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <string>

// Null, or a message that lasts until this thread's next call.
using Error = const char*;

// No exception may cross into Rust.
template <typename Body>
Error guarded(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

// For the body of a function that needs a libtorch with CUDA.
#ifdef USE_C10D_NCCL
#define WITH_CUDA(...) guarded([&] { __VA_ARGS__ })
#else
#define WITH_CUDA(...) "this libtorch was built without CUDA"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#endif
