// Large device buffers cost the host only the pages that are written. A cache takes most of the
// device's memory, and a small model uses little of it.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu {

constexpr size_t kLargeBuffer = 32 << 20;

// Host memory, at least `kLargeBuffer` of it, that reads as poison.
c10::DataPtr poisoned_pages(size_t bytes);

// Host memory of any size that reads as zeros, and is not the host's until it is written.
c10::DataPtr blank_pages(size_t bytes);

// Zeroes a large contiguous host tensor by giving its pages back. False for any other tensor.
bool zero_pages(const at::Tensor& tensor);

}  // namespace npu
