#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "graphs.h"
#include "machine.h"

namespace npu {
namespace {

constexpr uint64_t kOffsetPerLaunch = 4;

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(c10::DeviceIndex device)
      : GeneratorImpl({kNPU, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override {
    forbid_during_capture("reseeding a generator");
    state_ = {seed, 0};
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_state(const c10::TensorImpl& state) override {
    forbid_during_capture("reseeding a generator");
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "An npu generator's state has 16 bytes.");
    std::memcpy(&state_, state.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  DeviceGenerator* clone_impl() const override {
    auto* twin = new DeviceGenerator(device().index());
    twin->state_ = state_;
    return twin;
  }

  State state_;
};

// The CPU's engine reads 32 bits of its seed, so all 64 must reach the low half.
uint64_t scrambled(uint64_t bits) {
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 32)) * 0x9E3779B97F4A7C15ULL + 1;
  return bits ^ (bits >> 32);
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  forbid_during_capture("creating a generator");
  return at::make_generator<DeviceGenerator>(device);
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* generators = [] {
    auto* made = new at::Generator[kMaxDevices];
    for (int i = 0; i < kMaxDevices; ++i) made[i] = at::make_generator<DeviceGenerator>(i);
    return made;
  }();
  return generators[device];
}

at::Generator next_host_generator(const at::Generator& generator) {
  auto* state = generator.unsafeGetGeneratorImpl();
  const uint64_t offset = state->get_offset();
  state->set_offset(offset + kOffsetPerLaunch);
  return at::detail::createCPUGenerator(scrambled(scrambled(state->current_seed()) + offset));
}

}  // namespace npu
