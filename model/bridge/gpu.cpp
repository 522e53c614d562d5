// CUDA's device properties, graphs, events and pinned transfers. Without CUDA in libtorch, each is an error.
// Streams are used in their device-neutral form, which spares the binary a link of its own to the CUDA runtime.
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

Error stagger_gpu_free_bytes(int8_t gpu, uint64_t* bytes) {
  return WITH_CUDA({
    // The first tensor sets up libtorch's allocator.
    at::empty({1}, at::Device(at::kCUDA, gpu));
    *bytes = c10::cuda::CUDACachingAllocator::get()->getMemoryInfo(gpu).first;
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

Error stagger_event_record(int8_t gpu, c10::Event** out) {
  return WITH_CUDA({
    auto made = std::make_unique<c10::Event>(c10::kCUDA);
    made->record(c10::cuda::getCurrentCUDAStream(gpu).unwrap());
    *out = made.release();
  });
}

Error stagger_event_wait(c10::Event* event) { return guarded([&] { event->synchronize(); }); }

void stagger_event_free(c10::Event* event) { delete event; }

Error stagger_pinned_bytes(int64_t count, at::Tensor** out) {
  return WITH_CUDA({ *out = new at::Tensor(at::empty({count}, at::TensorOptions(at::kByte).pinned_memory(true)).zero_()); });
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

// Copies flat bytes between the host and a GPU. Ordinary memory goes through two pinned buffers, so that the host
// fills or empties one while the other is on the bus.
Error stagger_transfer(const at::Tensor* to, const at::Tensor* from) {
  return WITH_CUDA({
    if ((to->is_cuda() ? from : to)->is_pinned()) {
      to->copy_(*from);
      return;
    }
    const int64_t piece = int64_t{1} << 24;
    const auto stream = c10::cuda::getCurrentCUDAStream((to->is_cuda() ? to : from)->get_device()).unwrap();
    const auto targets = to->split(piece);
    const auto sources = from->split(piece);
    const auto pinned = at::empty({2, piece}, at::TensorOptions(at::kByte).pinned_memory(true));
    const auto stage = [&](size_t index) { return pinned.select(0, index % 2).narrow(0, 0, sources[index].numel()); };
    for (size_t index = 0; index <= sources.size(); ++index) {
      // Whichever of the two copies crosses the bus starts first, and does not block.
      const bool more = index < sources.size();
      if (more && from->is_cuda()) stage(index).copy_(sources[index], /*non_blocking=*/true);
      if (index > 0) targets[index - 1].copy_(stage(index - 1), /*non_blocking=*/true);
      if (more && !from->is_cuda()) stage(index).copy_(sources[index]);
      stream.synchronize();
    }
  });
}

}  // extern "C"
