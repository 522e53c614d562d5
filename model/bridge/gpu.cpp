// CUDA's device properties, graphs, events and pinned transfers. Without CUDA in libtorch, each is an error.
// Streams are used in their device-neutral form, which spares the binary a link of its own to the CUDA runtime.
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include "bridge.h"

#ifdef USE_C10D_NCCL
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/core/StreamGuard.h>

struct Graph {
  at::cuda::CUDAGraph graph;
  // The stream that it was captured on, which cannot be the default one.
  c10::Stream stream;

  explicit Graph(c10::Stream stream) : stream(stream) {}
};
#else
struct Graph {};
#endif

extern "C" {

Error stagger_gpu_properties(int8_t gpu, uint64_t* bytes, int32_t* generation) {
  return WITH_CUDA({
    const auto* properties = at::cuda::getDeviceProperties(gpu);
    *bytes = properties->totalGlobalMem;
    *generation = properties->major;
  });
}

Error stagger_gpu_name(int8_t gpu, char (*name)[256]) {
  return WITH_CUDA({ std::copy_n(at::cuda::getDeviceProperties(gpu)->name, sizeof *name, *name); });
}

Error stagger_gpu_free_bytes(int8_t gpu, uint64_t* bytes) {
  return WITH_CUDA({
    // The first tensor sets up libtorch's allocator.
    at::empty({1}, at::Device(at::kCUDA, gpu));
    *bytes = c10::cuda::CUDACachingAllocator::get()->getMemoryInfo(gpu).first;
  });
}

Error stagger_gpu_limit(int8_t gpu, uint64_t bytes) {
  return WITH_CUDA({
    at::empty({1}, at::Device(at::kCUDA, gpu));
    const double whole = at::cuda::getDeviceProperties(gpu)->totalGlobalMem;
    c10::cuda::CUDACachingAllocator::setMemoryFraction(std::min(bytes / whole, 1.0), gpu);
  });
}

// Runs `work` once, so that libraries set up what they must, and then captures it. A `sibling` shares its memory.
Error stagger_graph_capture(int8_t gpu, Graph* sibling, void (*work)(void*), void* context, Graph** out) {
  return WITH_CUDA({
    auto made = std::make_unique<Graph>(sibling ? sibling->stream : c10::cuda::getStreamFromPool(false, gpu).unwrap());
    c10::cuda::getCurrentCUDAStream(gpu).unwrap().synchronize();
    c10::StreamGuard on_stream(made->stream);
    work(context);
    made->stream.synchronize();
    // Thread-local mode lets NCCL's watchdog go on calling CUDA meanwhile.
    made->graph.capture_begin(sibling ? sibling->graph.pool() : at::cuda::graph_pool_handle(),
                              cudaStreamCaptureModeThreadLocal);
    work(context);
    made->graph.capture_end();
    *out = made.release();
  });
}

Error stagger_graph_replay(Graph* graph) { return WITH_CUDA({ graph->graph.replay(); }); }

void stagger_graph_free(Graph* graph) { delete graph; }

// A thread starts on GPU 0. Each call on an event goes back to the thread's own GPU at its end, which would make a context
// there. So all three make the event's GPU the thread's own first.
Error stagger_event_record(int8_t gpu, c10::Event** out) {
  return WITH_CUDA({
    c10::DeviceGuard on_gpu(c10::Device(c10::kCUDA, gpu));
    auto made = std::make_unique<c10::Event>(c10::kCUDA);
    made->record(c10::cuda::getCurrentCUDAStream(gpu).unwrap());
    *out = made.release();
  });
}

Error stagger_event_wait(c10::Event* event) {
  return guarded([&] {
    c10::DeviceGuard on_gpu(event->device());
    event->synchronize();
  });
}

void stagger_event_free(c10::Event* event) {
  // A GPU that has failed says so at its next use.
  guarded([&] {
    c10::DeviceGuard on_gpu(event->device());
    delete event;
  });
}

Error stagger_pinned_like(const at::Tensor* like, at::Tensor** out) {
  return WITH_CUDA({ *out = new at::Tensor(at::empty(like->sizes(), like->options().pinned_memory(true))); });
}

// libtorch keeps the pinned copy from other uses until the GPU has read it.
Error stagger_upload(const at::Tensor* from, int8_t gpu, at::Tensor** out) {
  return WITH_CUDA({
    const auto pinned = at::empty(from->sizes(), from->options().pinned_memory(true)).copy_(*from);
    *out = new at::Tensor(pinned.to(at::Device(at::kCUDA, gpu), from->scalar_type(), /*non_blocking=*/true));
  });
}

Error stagger_start_copy(const at::Tensor* to, const at::Tensor* from) {
  return guarded([&] { to->copy_(*from, /*non_blocking=*/true); });
}

// Graphs are captured on streams of the pool with low priority, so this is never one of those.
Error stagger_on_copy_stream(int8_t gpu, void (*work)(void*), void* context) {
  return WITH_CUDA({
    c10::StreamGuard on_stream(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, gpu).unwrap());
    work(context);
  });
}

}  // extern "C"
