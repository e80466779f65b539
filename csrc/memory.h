// Device memory: host memory under another label, poisoned when fresh and charged to a device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>
#include <memory>

namespace npu {

// Every bit set: NaN as a float and -1 as an integer.
inline constexpr int kPoison = 0xFF;

// Memory that graphs share. What one tensor frees, the next one captured on its stream reuses.
class Pool;
std::shared_ptr<Pool> find_pool(c10::MempoolId_t id, c10::DeviceIndex device);
// Sends this thread's allocations to `pool`; null sends them back to the device. `origin` is the
// stream on which the capture began.
void allocate_from(std::shared_ptr<Pool> pool, c10::StreamId origin = 0);

// Takes memory as HCCL does: from the device, unseen by the allocator's figures. Negative `bytes`
// give it back. Returns all that the device holds so.
int64_t hold_outside_allocator(int device, int64_t bytes);

c10::DeviceAllocator* device_allocator();
void require_device_dtype(c10::ScalarType dtype);
at::Tensor allocate_like(const at::Tensor& prototype, c10::DeviceIndex device);

// A CPU tensor over a tensor's bytes. It keeps them valid but not charged.
at::Tensor host_alias(const at::Tensor& tensor);
// Turns a CPU kernel's result into a device tensor without copying it.
at::Tensor adopt(const at::Tensor& result, c10::DeviceIndex device);
// A device tensor at the same address that does not keep the allocation alive.
at::Tensor weak_alias(const at::Tensor& tensor);

// Becomes true when the allocation is freed. Null for pool memory, which its graphs keep.
using FreedFlag = std::shared_ptr<std::atomic<bool>>;
FreedFlag freed_flag(const at::Tensor& tensor);

}  // namespace npu
