// The parts of the simulated device that lie within libtorch: its memory, and the record of a graph's calls.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "bridge.h"

namespace {

// With every bit set, fp32 and bf16 are NaN, and an index is -1.
constexpr int kPoison = 0xff;

// The bytes of the tensors that one thread has made. Another thread may free them.
struct Account {
  std::atomic<int64_t> live{0};
  int64_t peak = 0;
  int64_t limit = INT64_MAX;
};

thread_local std::shared_ptr<Account> account = std::make_shared<Account>();

// Lies just before a tensor's bytes.
struct alignas(64) Header {
  size_t bytes;
  std::shared_ptr<Account> account;
};

void release(void* data) {
  if (data == nullptr) return;
  auto* header = static_cast<Header*>(data) - 1;
  // Unlike memset, this is not optimised away before a free.
  std::fill_n(static_cast<volatile uint64_t*>(data), (header->bytes + 7) / 8, ~uint64_t{0});
  header->account->live -= header->bytes;
  header->~Header();
  std::free(header);
}

class PoisoningAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::Device(c10::kCPU)};
    const bool is_allowed = static_cast<int64_t>(bytes) <= account->limit - account->live;
    void* block = is_allowed ? std::aligned_alloc(64, sizeof(Header) + (bytes + 63) / 64 * 64) : nullptr;
    TORCH_CHECK(block != nullptr, "out of memory: cannot allocate ", bytes, " bytes");
    account->peak = std::max<int64_t>(account->peak, account->live += bytes);
    void* data = new (block) Header{bytes, account} + 1;
    std::memset(data, kPoison, bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

void poison(const c10::Storage& storage) {
  if (storage.nbytes() > 0) std::memset(storage.mutable_data(), kPoison, storage.nbytes());
}

// Where a tensor lay. As in a CUDA graph, this does not keep its memory alive.
class Address {
 public:
  explicit Address(const at::Tensor& tensor)
      : storage_(tensor.storage().getWeakStorageImpl()),
        type_(tensor.scalar_type()),
        offset_(tensor.storage_offset()),
        sizes_(tensor.sizes().vec()),
        strides_(tensor.strides().vec()) {}

  at::Tensor tensor() const {
    auto storage = storage_.lock();
    TORCH_CHECK(storage, "a graph uses memory that has been freed");
    return at::empty({0}, type_).set_(c10::Storage(std::move(storage)), offset_, sizes_, strides_);
  }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  at::ScalarType type_;
  int64_t offset_;
  std::vector<int64_t> sizes_, strides_;
};

// `value` with `change` applied to each tensor in it, apart from plain numbers that libtorch has wrapped as tensors.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    return tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? change(tensor) : value;
  }
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) list.set(index, map_tensors(list.get(index), change));
  return list;
}

// A call of libtorch's, with its scalars and without its tensors, whose addresses are listed in order.
struct Call {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<Address> inputs, outputs;

  Call(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> given) : op(op) {
    static const auto* stand_in = new at::Tensor(at::empty({0}));
    for (const auto& argument : given) {
      arguments.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
        inputs.emplace_back(tensor);
        return c10::IValue(*stand_in);
      }));
    }
  }

  void run() const {
    torch::jit::Stack stack;
    auto input = inputs.begin();
    for (const auto& argument : arguments) {
      stack.push_back(map_tensors(argument, [&](const at::Tensor&) { return c10::IValue((input++)->tensor()); }));
    }
    op.callBoxed(&stack);
    for (size_t index = 0; index < outputs.size(); ++index) outputs[index].tensor().copy_(stack[index].toTensor());
  }
};

}  // namespace

struct Record {
  std::vector<Call> calls;
  // Of the kernels that Rust launches between those calls.
  std::vector<Address> addresses;
  // What was allocated during the capture, and so belongs to the graph.
  std::vector<c10::Storage> scratch;
};

namespace {

// libtorch itself leaves this key unused. It comes after the calls that are only made of others have been taken apart.
constexpr auto kCapturing = c10::DispatchKey::Fake;
thread_local Record* capturing = nullptr;

bool reads_the_device(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.operator_name().name != "aten::index") {
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  }
  bool has_mask = false;
  map_tensors(arguments[1], [&](const at::Tensor& index) {
    has_mask |= index.scalar_type() == at::kBool;
    return c10::IValue(index);
  });
  return has_mask;
}

void capture(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard directly(kCapturing);
  const auto& schema = op.schema();
  const auto count = schema.arguments().size();
  const auto arguments = torch::jit::last(*stack, count).vec();
  TORCH_CHECK(!reads_the_device(op, arguments), schema.name(), " reads the device while a graph is being captured");

  const bool has_alias = schema.hasAnyAliasInfo() || schema.name() == "aten::_unsafe_view";
  if (op.hasTag(at::Tag::inplace_view) || (has_alias && !schema.is_mutable())) return op.callBoxed(stack);
  if (schema.is_mutable()) {
    capturing->calls.emplace_back(op, arguments);
    torch::jit::drop(*stack, count);
    for (const auto& result : schema.returns()) {
      for (size_t index = 0; index < count; ++index) {
        const auto* alias = schema.arguments()[index].alias_info();
        if (alias && result.alias_info() && *alias == *result.alias_info()) stack->push_back(arguments[index]);
      }
    }
    return;
  }

  // Only running it tells the shapes of its results. Indices have not been computed yet, so zeros stand in for them.
  for (auto argument = stack->end() - count; argument != stack->end(); ++argument) {
    *argument = map_tensors(*argument, [](const at::Tensor& tensor) {
      return c10::IValue(tensor.is_floating_point() ? tensor : at::zeros_like(tensor));
    });
  }
  op.callBoxed(stack);
  Call call(op, arguments);
  for (const auto& result : torch::jit::last(*stack, schema.returns().size())) {
    TORCH_CHECK(result.isTensor(), "the simulated device cannot capture ", schema.name());
    call.outputs.emplace_back(result.toTensor());
    poison(capturing->scratch.emplace_back(result.toTensor().storage()));
  }
  if (schema.name().find("empty") == std::string::npos) capturing->calls.push_back(std::move(call));
}

}  // namespace

extern "C" {

// Once, and for the rest of the process.
void stagger_simulate_device() {
  // Never destroyed: tensors may outlive static destructors.
  c10::SetCPUAllocator(new PoisoningAllocator(), /*priority=*/2);
  auto* library = new torch::Library(torch::Library::IMPL, "_", kCapturing, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&capture>());
}

void stagger_simulated_memory(int64_t* live, int64_t* peak) {
  *live = account->live;
  *peak = std::exchange(account->peak, *live);
}

void stagger_simulated_limit(int64_t bytes) { account->limit = bytes; }

Record* stagger_record_begin() {
  c10::impl::tls_set_dispatch_key_included(kCapturing, true);
  return capturing = new Record();
}

void stagger_record_end() {
  c10::impl::tls_set_dispatch_key_included(kCapturing, false);
  capturing = nullptr;
}

size_t stagger_record_length(const Record* record) { return record->calls.size(); }

size_t stagger_record_address(Record* record, const at::Tensor* tensor) {
  record->addresses.emplace_back(*tensor);
  return record->addresses.size() - 1;
}

Error stagger_record_tensor(const Record* record, size_t address, at::Tensor** out) {
  return guarded([&] { *out = new at::Tensor(record->addresses.at(address).tensor()); });
}

Error stagger_record_run(const Record* record, size_t call) {
  return guarded([&] { record->calls.at(call).run(); });
}

void stagger_record_poison_scratch(const Record* record) {
  for (const auto& storage : record->scratch) poison(storage);
}

void stagger_record_free(Record* record) { delete record; }

}  // extern "C"
