// c10d, the engine under torch.distributed: NCCL on GPUs and Gloo on CPUs.
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#ifdef USE_C10D_NCCL
#include <c10/cuda/CUDAFunctions.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include <mutex>
#include <random>
#include <thread>

#include "bridge.h"

struct Group {
  // For the model's tensors: NCCL on GPUs.
  c10::intrusive_ptr<c10d::Backend> of_device;
  // Always Gloo. A rank that waits in it runs no kernel, and holds up none of its GPU's streams.
  c10::intrusive_ptr<c10d::Backend> of_host;
  bool nccl = false;
  // NCCL is set up when it is first used. Until then the GPU has no context, and a child process can measure it even in
  // exclusive mode.
  std::function<c10::intrusive_ptr<c10d::Backend>()> make_nccl;
  std::vector<c10::intrusive_ptr<c10d::Work>> pending;
};

enum Operation : int32_t { kBroadcast, kSum, kMax, kSumSlices, kGatherSlices };

static c10::intrusive_ptr<c10d::Work> start(c10d::Backend& backend, bool nccl, Operation operation, at::Tensor tensor) {
  // A group's first collective enters it in c10d's flight recorder, which the whole process shares, without a lock.
  // Gloo only queues the work, so ranks that share a process can take turns. NCCL may wait here for its peers.
  static std::mutex recorder;
  auto turn = nccl ? std::unique_lock<std::mutex>() : std::unique_lock(recorder);
  const auto own_slice = [&] { return tensor.chunk(backend.getSize())[backend.getRank()]; };
  std::vector<at::Tensor> tensors{tensor};
  c10d::AllreduceOptions options;
  if (operation == kBroadcast) return backend.broadcast(tensors);
  if (operation == kMax) options.reduceOp = c10d::ReduceOp::MAX;
  if (operation == kGatherSlices) {
    at::Tensor own = own_slice();
    return backend._allgather_base(tensor, own);
  }
  // Gloo's reduce-scatter is an all-reduce of a copy, so there the all-reduce alone is cheaper.
  if (operation == kSumSlices && nccl) {
    at::Tensor own = own_slice();
    return backend._reduce_scatter_base(own, tensor);
  }
  return backend.allreduce(tensors, options);
}

struct Meeting {
  const char* place;  // A file if `port` is 0, and otherwise a host.
  const char* prefix;
  const char* own_address;
  int32_t port;
  int32_t listener;  // A bound socket on which this rank serves the store, or -1.
};

static c10::intrusive_ptr<c10d::Store> open_store(const Meeting& meeting, int size, std::chrono::milliseconds timeout) {
  if (meeting.port == 0) return c10::make_intrusive<c10d::FileStore>(meeting.place, size);
  c10d::TCPStoreOptions options;
  options.port = meeting.port;
  options.timeout = timeout;
  options.waitWorkers = false;
  options.isServer = meeting.listener >= 0;
  if (options.isServer) options.masterListenFd = meeting.listener;
  return c10::make_intrusive<c10d::PrefixStore>(meeting.prefix, c10::make_intrusive<c10d::TCPStore>(meeting.place, options));
}

// torchrun keeps its store from one start of the workers to the next, and each host counts those starts for itself. So the
// ranks agree on fresh keys: each leaves a new word, and rank 0 answers that very word with the name of this start.
static c10::intrusive_ptr<c10d::Store> fresh_keys(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                                  std::chrono::milliseconds timeout) {
  std::random_device random;
  const auto word = std::to_string(random()) + "-" + std::to_string(random());
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  auto pause = [&] {
    TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "not all ranks came within `learner.timeout_s`");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  };
  if (rank > 0) {
    store->set("word/" + std::to_string(rank), word);
    while (!store->check({"answer/" + word})) pause();
    const auto name = store->get_to_str("answer/" + word);
    store->set(name + "/heard/" + std::to_string(rank), word);
    return c10::make_intrusive<c10d::PrefixStore>(name, store);
  }
  for (int other = 1; other < size; ++other) {
    const auto key = "word/" + std::to_string(other);
    while (!store->check({word + "/heard/" + std::to_string(other)})) {
      if (store->check({key})) store->set("answer/" + store->get_to_str(key), word);
      pause();
    }
  }
  return c10::make_intrusive<c10d::PrefixStore>(word, store);
}

// Whether any rank says so.
static bool any_rank(c10d::Store& store, const std::string& question, bool answer, int rank, int size) {
  store.set(question + "/" + std::to_string(rank), std::string(answer ? "yes" : "no"));
  for (int other = 0; other < size; ++other) answer |= store.get_to_str(question + "/" + std::to_string(other)) == "yes";
  return answer;
}

extern "C" {

// A negative `gpu` on any rank selects Gloo, and makes it negative on all.
Error stagger_group_join(const Meeting* meeting, int32_t rank, int32_t size, int32_t* gpu, int64_t timeout_ms, Group** out) {
  return guarded([&] {
    std::chrono::milliseconds timeout(timeout_ms);
    auto store = open_store(*meeting, size, timeout);
    store->setTimeout(timeout);
    if (meeting->port != 0) store = fresh_keys(store, rank, size, timeout);
    if (any_rank(*store, "gloo", *gpu < 0, rank, size)) *gpu = -1;
    // NCCL's group reads this as it is made, and only then rules out the algorithms whose sums vary.
    if (any_rank(*store, "deterministic", at::globalContext().deterministicAlgorithms(), rank, size)) {
      at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    }
    auto group = std::make_unique<Group>();
    const auto gloo = [&](const char* name) {
      auto options = c10d::ProcessGroupGloo::Options::create(timeout);
      const char* interface = meeting->port == 0 ? nullptr : getenv("GLOO_SOCKET_IFNAME");
      options->devices.push_back(interface ? c10d::ProcessGroupGloo::createDeviceForInterface(interface)
                                           : c10d::ProcessGroupGloo::createDeviceForHostname(meeting->own_address));
      auto keys = c10::make_intrusive<c10d::PrefixStore>(name, store);
      return c10::make_intrusive<c10d::ProcessGroupGloo>(keys, rank, size, options);
    };
    group->of_host = gloo("host");
    if (*gpu < 0) {
      group->of_device = gloo("device");
    } else {
#ifdef USE_C10D_NCCL
      group->nccl = true;
      group->make_nccl = [=, gpu = static_cast<c10::DeviceIndex>(*gpu)] {
        c10::cuda::set_device(gpu);
        auto options = c10d::ProcessGroupNCCL::Options::create();
        options->timeout = timeout;
        return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
      };
#else
      TORCH_CHECK(false, "this libtorch was built without NCCL");
#endif
    }
    *out = group.release();
  });
}

Error stagger_group_start(Group* group, Operation operation, const at::Tensor* tensor) {
  return guarded([&] {
    if (!group->of_device) group->of_device = group->make_nccl();
    group->pending.push_back(start(*group->of_device, group->nccl, operation, *tensor));
  });
}

Error stagger_group_on_host(Group* group, Operation operation, const at::Tensor* tensor) {
  return guarded([&] { start(*group->of_host, /*nccl=*/false, operation, *tensor)->wait(); });
}

Error stagger_group_wait(Group* group) {
  return guarded([&] {
    for (auto& work : std::exchange(group->pending, {})) work->wait();
  });
}

Error stagger_group_leave(Group* group, bool together) {
  return guarded([&] {
    std::unique_ptr<Group> owned(group);
    // An orderly shutdown waits for collectives that a lost peer will never finish.
    if (owned->nccl && owned->of_device) together ? owned->of_device->shutdown() : owned->of_device->abort();
  });
}

}  // extern "C"
