// Threads, memory, and the kernels that tch has no binding for.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/Version.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "bridge.h"

namespace {

class ForeignAllocator final : public c10::Allocator {
 public:
  void* (*obtain)(size_t bytes, size_t alignment) = nullptr;
  c10::DeleterFnPtr release = nullptr;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes == 0 ? nullptr : obtain(bytes, 64);
    TORCH_CHECK(bytes == 0 || data != nullptr, "out of memory: cannot allocate ", bytes, " bytes");
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

// As OpenMP counted them when it was loaded, before the process was pinned to some.
const unsigned cores_at_start = [] {
  const auto count = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_procs"));
  return count ? count() : 1;
}();

thread_local void (*call_entered)(const char*) = nullptr;
thread_local void (*call_left)() = nullptr;

}  // namespace

extern "C" {

void stagger_set_allocator(void* (*obtain)(size_t, size_t), void (*release)(void*)) {
  // Never destroyed: tensors may outlive static destructors.
  auto* allocator = new ForeignAllocator();
  allocator->obtain = obtain;
  allocator->release = release;
  c10::SetCPUAllocator(allocator, /*priority=*/1);
}

const char* stagger_library() {
  Dl_info found;
  return dladdr(reinterpret_cast<void*>(&at::get_num_threads), &found) ? found.dli_fname : "an unknown file";
}

const char* stagger_cpu_capability() {
  static const std::string name = at::get_cpu_capability();
  return name.c_str();
}

// cuDNN compiles attention with NVRTC, which cannot find its own builtins in a wheel. Python's torch loads them too.
void stagger_load_nvrtc() {
  const auto folder = std::filesystem::path(stagger_library()).parent_path() / "../../nvidia/cu13/lib";
  for (const char* name : {"libnvrtc-builtins.so.13.0", "libnvrtc.so.13"}) {
    dlopen((folder / name).c_str(), RTLD_NOW | RTLD_GLOBAL);
  }
}

// at::parallel_for is a template, and would run on one thread if this file were compiled without OpenMP, as it is by
// Apple's compiler. An iterator's loop was compiled with libtorch, and hands each thread one stretch of the cells.
void stagger_on_each_thread(void (*work)(void*), void* context) {
  // They are never touched, and are so many that rounding up each stretch leaves no thread without one.
  static auto* cells = new at::TensorIterator(
      at::TensorIteratorConfig().add_owned_const_input(at::empty({1 << 20}, at::kByte)).build());
  cells->for_each([=](char**, const int64_t*, int64_t, int64_t) { work(context); }, /*grain_size=*/1);
}

void stagger_begin_spare_team() {
  // What `#pragma omp parallel` calls in GNU OpenMP, which libtorch brings along on Linux.
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  if (auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"))) {
    parallel([](void*) {}, nullptr, cores_at_start + 1, 0);
  }
}

void stagger_prefer_deterministic_kernels() {
  // With next to no workspace cuBLAS cannot split a sum, so a row of a product has the same bits in any batch.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8", /*overwrite=*/1);
  setenv("CUBLASLT_WORKSPACE_SIZE", "1", /*overwrite=*/1);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

uint64_t stagger_observe_calls(void (*enter)(const char*), void (*leave)()) {
  call_entered = enter;
  call_left = leave;
  // Autograd's threads inherit the callbacks, but not these two pointers.
  return at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        if (call_entered) call_entered(call.name());
        return nullptr;
      },
      [](const at::RecordFunction&, at::ObserverContext*) {
        if (call_left) call_left();
      }));
}

void stagger_stop_observing(uint64_t handle) { at::removeCallback(handle); }

struct AdamStep {
  double lr, beta1, beta2, weight_decay, eps;
};

Error stagger_adamw(const at::Tensor* weights, const at::Tensor* gradient, const at::Tensor* first,
                    const at::Tensor* second, const at::Tensor* count, const at::Tensor* divisor, AdamStep step) {
  return guarded([&] {
    at::_fused_adamw_({*weights}, {*gradient}, {*first}, {*second}, {}, {*count}, step.lr, step.beta1, step.beta2,
                      step.weight_decay, step.eps, /*amsgrad=*/false, /*maximize=*/false, *divisor);
  });
}

struct FlashSpans {
  const at::Tensor *query_starts, *key_starts, *key_lengths;
  int64_t longest_query, longest_key, window;
  double scale;
};

Error stagger_flash(const at::Tensor* q, const at::Tensor* k, const at::Tensor* v, FlashSpans spans, bool causal,
                    at::Tensor** out, at::Tensor** logsumexp) {
  return guarded([&] {
    auto used = spans.key_lengths ? std::optional(*spans.key_lengths) : std::nullopt;
    std::optional<int64_t> earlier, later;
    if (spans.window >= 0) {
      earlier = spans.window;
      later = 0;
    }
    auto result = at::_flash_attention_forward(*q, *k, *v, *spans.query_starts, *spans.key_starts, spans.longest_query,
                                               spans.longest_key, /*dropout_p=*/0.0, causal,
                                               /*return_debug_mask=*/false, spans.scale, earlier, later, used);
    *out = new at::Tensor(std::get<0>(result));
    *logsumexp = new at::Tensor(std::get<1>(result));
  });
}

struct Dense {
  const at::Tensor *q, *k, *v;
  double scale;
};

// cuDNN's causal attention. A CPU's own stands in for it.
Error stagger_dense_attention(Dense in, at::Tensor** out, at::Tensor** logsumexp) {
  return guarded([&] {
    const auto keep = [&](const auto& result) {
      *out = new at::Tensor(std::get<0>(result));
      *logsumexp = new at::Tensor(std::get<1>(result));
    };
    if (!in.q->is_cuda()) {
      return keep(at::_scaled_dot_product_flash_attention_for_cpu(*in.q, *in.k, *in.v, 0.0, true, {}, in.scale));
    }
    keep(at::_scaled_dot_product_cudnn_attention(*in.q, *in.k, *in.v, /*attn_bias=*/{}, /*compute_log_sumexp=*/true,
                                                 /*dropout_p=*/0.0, /*is_causal=*/true, false, in.scale));
  });
}

Error stagger_dense_attention_backward(Dense in, const at::Tensor* dy, const at::Tensor* out,
                                       const at::Tensor* logsumexp, at::Tensor** dq, at::Tensor** dk, at::Tensor** dv) {
  return guarded([&] {
    // The random state is read only for dropout. Without the spans' bounds, the sequence is taken to be dense.
    const auto unused = at::zeros({}, in.q->options().dtype(at::kLong));
    const auto length = in.q->size(2);
    const auto [q, k, v] =
        in.q->is_cuda()
            ? at::_scaled_dot_product_cudnn_attention_backward(*dy, *in.q, *in.k, *in.v, *out, *logsumexp, unused, unused,
                                                               {}, {}, {}, length, length, 0.0, true, in.scale)
            : at::_scaled_dot_product_flash_attention_for_cpu_backward(*dy, *in.q, *in.k, *in.v, *out, *logsumexp, 0.0,
                                                                       true, {}, in.scale);
    *dq = new at::Tensor(q);
    *dk = new at::Tensor(k);
    *dv = new at::Tensor(v);
  });
}

}  // extern "C"
