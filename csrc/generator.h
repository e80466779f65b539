// Random generators. As on the hardware, the whole state is a seed and an offset.
#pragma once

#include <ATen/core/Generator.h>

namespace npu {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);
// The CPU generator for one launch. It moves the device generator's offset on.
at::Generator next_host_generator(const at::Generator& generator);

}  // namespace npu
