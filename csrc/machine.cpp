#include "machine.h"

#include <charconv>
#include <cstdlib>
#include <set>
#include <sstream>

namespace npu {
namespace {

thread_local c10::DeviceIndex selected_device = 0;

}  // namespace

// Read on every call: launchers narrow a worker's devices after it has imported the plugin.
int device_count() {
  const char* visible = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (visible == nullptr) return machine.installed_devices;
  std::set<int> seen;
  std::istringstream entries(visible);
  for (std::string entry; std::getline(entries, entry, ',');) {
    int id = -1;
    std::from_chars(entry.data(), entry.data() + entry.size(), id);
    if (id < 0 || id >= machine.installed_devices || !seen.insert(id).second) break;
  }
  return static_cast<int>(seen.size());
}

c10::DeviceIndex current_device() { return selected_device; }

void set_device(c10::DeviceIndex index) { selected_device = index; }

c10::DeviceIndex index_of(c10::Device device) {
  if (!device.has_index() || device.index() == selected_device) return selected_device;
  TORCH_CHECK(device.index() < device_count(), "There is no ", device, ": the simulator shows ",
              device_count(),
              " devices. See VLLM_ASCEND_MTP_SIM_DEVICES and ASCEND_RT_VISIBLE_DEVICES.");
  return device.index();
}

}  // namespace npu
