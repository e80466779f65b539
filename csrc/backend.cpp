#include "backend.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>

#include "events.h"
#include "generator.h"
#include "graphs.h"
#include "launch.h"
#include "machine.h"
#include "memory.h"
#include "pinned.h"

namespace npu {
namespace {

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNPU; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {kNPU, current_device()}; }
  void setDevice(c10::Device device) const override { set_device(index_of(device)); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) set_device(device.index());
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(index_of(device));
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return default_stream(index_of(device));
  }

  c10::Stream getNewStream(c10::Device device, int) const override {
    return next_pooled_stream(index_of(device));
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto previous = getStream(stream.device());
    set_current_stream(stream);
    return previous;
  }

  bool isStreamCapturing(const c10::Stream& stream) const override {
    DeviceLock lock;
    return is_capturing(stream_of(stream));
  }

  bool queryStream(const c10::Stream& stream) const override { return query_stream(stream); }

  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for_stream(stream, "synchronising a stream");
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    wait_for_device(index_of({kNPU, device}));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new Event;
    static_cast<Event*>(*event)->record(stream);
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) static_cast<Event*>(event)->block(stream);
  }

  bool queryEvent(void* event) const override {
    return event == nullptr || static_cast<Event*>(event)->query();
  }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) static_cast<Event*>(event)->synchronize();
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return static_cast<Event*>(start)->milliseconds_until(*static_cast<Event*>(end));
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(index_of({kNPU, device}));
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(index_of({kNPU, device}));
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    auto data = device_allocator()->allocate(bytes);
    if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
      std::memcpy(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                         std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only host tensors can be pinned.");
  require_device_dtype(c10::dtype_or_default(dtype));
  c10::DeviceGuard guard(device.value_or(kNPU));
  at::Tensor tensor = at::detail::empty_strided_generic(
      size, stride, device_allocator(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      c10::dtype_or_default(dtype));
  poison_on_replay(tensor);
  return tensor;
}

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  const auto model = at::detail::empty_meta(size, c10::kByte, format);
  return empty_strided(size, model.strides(), dtype, layout, device, pin_memory);
}

// The CPU's kernels for these never look at the device, and allocate through the storage.
void change_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& self = *(stack->end() - op.schema().arguments().size());
  c10::DeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  device_allocator()->recordStream(tensor.storage().data_ptr(), stream);
}

// Never destroyed: undoing registrations while the process exits races with PyTorch's teardown.
torch::Library& library(torch::Library::Kind kind, const char* name) {
  const auto key = kind == torch::Library::IMPL ? std::optional(c10::DispatchKey::PrivateUse1)
                                                : std::nullopt;
  return *new torch::Library(kind, name, key, __FILE__, __LINE__);
}

}  // namespace

void register_backend(const std::vector<std::string>& launched,
                      const std::vector<std::string>& views) {
  c10::impl::registerDeviceGuard(kNPU, new Guard);
  c10::SetAllocator(kNPU, device_allocator());
  at::setHostAllocator(kNPU, pinned_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  using torch::CppFunction;
  library(torch::Library::IMPL, "_").fallback(CppFunction::makeFromBoxedFunction<launch>());
  auto& aten = library(torch::Library::IMPL, "aten");
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("record_stream", record_stream);
  for (const auto& name : launched) {
    aten.impl(name.c_str(), CppFunction::makeFromBoxedFunction<launch>());
  }
  for (const auto& name : views) {
    aten.impl(name.c_str(), CppFunction::makeFromBoxedFunction<change_view>());
  }
  library(torch::Library::DEF, "npu_simulator").def("weak_alias(Tensor tensor) -> Tensor");
  library(torch::Library::IMPL, "npu_simulator").impl("weak_alias", weak_alias);
}

}  // namespace npu
