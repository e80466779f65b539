#include "pinned.h"

#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <mutex>

#include "counts.h"
#include "memory.h"

namespace npu {
namespace {

auto& pinned_mutex = *new std::mutex;
auto& pinned_ranges = *new std::map<const char*, size_t>;

void free_pinned(void* data) {
  std::lock_guard lock(pinned_mutex);
  pinned_ranges.erase(static_cast<char*>(data));
  c10::free_cpu(data);
}

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    OwnTime own_time;
    // An empty tensor needs an address too, to be known as pinned.
    bytes = std::max<size_t>(bytes, 1);
    void* data = std::memset(c10::alloc_cpu(bytes), kPoison, bytes);
    std::lock_guard lock(pinned_mutex);
    pinned_ranges.emplace(static_cast<char*>(data), bytes);
    return {data, data, free_pinned, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  // Nothing is cached, and a queued copy keeps its own buffer alive.
  bool record_event(void* data, void*, c10::Stream) override { return is_pinned(data); }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

}  // namespace

at::HostAllocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  std::lock_guard lock(pinned_mutex);
  auto after = pinned_ranges.upper_bound(byte);
  if (after == pinned_ranges.begin()) return false;
  const auto& [start, size] = *std::prev(after);
  return byte < start + size;
}

}  // namespace npu
