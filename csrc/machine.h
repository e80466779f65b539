// The simulated host: its devices, and which one each thread uses.
#pragma once

#include <c10/core/Device.h>

namespace npu {

inline constexpr auto kNPU = c10::DeviceType::PrivateUse1;
inline constexpr int kMaxDevices = 127;

struct Machine {
  int installed_devices = 0;
  int64_t memory_bytes = 0;
  int64_t stream_budget = 0;
  bool shapes_only = false;
  bool late = false;
};

inline Machine machine;

int device_count();
c10::DeviceIndex current_device();
void set_device(c10::DeviceIndex index);
// The index that `device` means: its own, checked, or the current one.
c10::DeviceIndex index_of(c10::Device device);

}  // namespace npu
