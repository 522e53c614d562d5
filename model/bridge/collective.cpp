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
  c10::intrusive_ptr<c10d::Backend> backend;
  bool nccl = false;
  std::vector<c10::intrusive_ptr<c10d::Work>> pending;

  at::Tensor own_slice(const at::Tensor& flat) const { return flat.chunk(backend->getSize())[backend->getRank()]; }
};

enum Operation : int32_t { kBroadcast, kSum, kMax, kSumSlices, kGatherSlices };

static c10::intrusive_ptr<c10d::Work> start(Group& group, Operation operation, at::Tensor tensor) {
  std::vector<at::Tensor> tensors{tensor};
  c10d::AllreduceOptions options;
  if (operation == kBroadcast) return group.backend->broadcast(tensors);
  if (operation == kMax) options.reduceOp = c10d::ReduceOp::MAX;
  if (operation == kGatherSlices) {
    at::Tensor own = group.own_slice(tensor);
    return group.backend->_allgather_base(tensor, own);
  }
  // Gloo's reduce-scatter is an all-reduce of a copy, so there the all-reduce alone is cheaper.
  if (operation == kSumSlices && group.nccl) {
    at::Tensor own = group.own_slice(tensor);
    return group.backend->_reduce_scatter_base(own, tensor);
  }
  return group.backend->allreduce(tensors, options);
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
    if (*gpu < 0) {
      auto options = c10d::ProcessGroupGloo::Options::create(timeout);
      const char* interface = meeting->port == 0 ? nullptr : getenv("GLOO_SOCKET_IFNAME");
      options->devices.push_back(interface ? c10d::ProcessGroupGloo::createDeviceForInterface(interface)
                                           : c10d::ProcessGroupGloo::createDeviceForHostname(meeting->own_address));
      group->backend = c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
    } else {
#ifdef USE_C10D_NCCL
      c10::cuda::set_device(static_cast<c10::DeviceIndex>(*gpu));
      auto options = c10d::ProcessGroupNCCL::Options::create();
      options->timeout = timeout;
      group->backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
      group->nccl = true;
#else
      TORCH_CHECK(false, "this libtorch was built without NCCL");
#endif
    }
    *out = group.release();
  });
}

Error stagger_group_start(Group* group, Operation operation, const at::Tensor* tensor) {
  return guarded([&] {
    // A group's first collective enters it in c10d's flight recorder, which the whole process shares, without a lock.
    // Gloo only queues the work, so ranks that share a process can take turns. NCCL may wait here for its peers.
    static std::mutex recorder;
    auto turn = group->nccl ? std::unique_lock<std::mutex>() : std::unique_lock(recorder);
    group->pending.push_back(start(*group, operation, *tensor));
  });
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
    if (owned->nccl) together ? owned->backend->shutdown() : owned->backend->abort();
  });
}

}  // extern "C"
