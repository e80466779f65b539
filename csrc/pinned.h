// Pinned host memory: the only kind that a copy can use without making the host wait.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

namespace npu {

at::HostAllocator* pinned_allocator();
bool is_pinned(const void* address);

}  // namespace npu
