#include "memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "counts.h"
#include "machine.h"
#include "pages.h"
#include "rules.h"
#include "streams.h"

namespace npu {
namespace {

constexpr size_t kGranule = 512;
constexpr size_t kSmallestSegment = 2 << 20;
constexpr size_t kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

// Never destroyed: tensors are still being freed while the process exits.
auto& memory_mutex = *new std::recursive_mutex;
auto* const device_stats = new c10::CachingDeviceAllocator::DeviceStats[kMaxDevices];
auto* const held_outside = new int64_t[kMaxDevices]();
auto& pools = *new std::map<std::pair<c10::MempoolId_t, int>, std::weak_ptr<Pool>>;
thread_local std::shared_ptr<Pool> capture_pool;
thread_local c10::StreamId capture_origin = 0;

// torch-npu reuses a freed block only on the stream that allocated it, so each stream that a
// capture forks has an arena of its own in the pool.
using Arena = c10::StreamId;
constexpr Arena kMainArena = -1;

Arena current_arena(c10::DeviceIndex device) {
  const c10::StreamId stream = current_stream(device).id();
  return stream == capture_origin ? kMainArena : stream;
}

size_t rounded(size_t bytes) { return (bytes + kGranule - 1) / kGranule * kGranule; }

size_t free_bytes(c10::DeviceIndex device) {
  const int64_t reserved = device_stats[device].reserved_bytes[kAll].current;
  return std::max<int64_t>(machine.memory_bytes - reserved - held_outside[device], 0);
}

void require_free(c10::DeviceIndex device, size_t bytes) {
  // On shapes alone the run goes on, so that its peak can tell how much is missing.
  if (bytes > free_bytes(device) && !machine.shapes_only) {
    ++device_stats[device].num_ooms;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "NPU out of memory: ", bytes,
                     " bytes were asked of npu:", int{device}, ", which has ", free_bytes(device),
                     " free of ", machine.memory_bytes,
                     ". VLLM_ASCEND_MTP_SIM_MEMORY_MB sets the simulated size.");
  }
}

void reserve(c10::DeviceIndex device, size_t bytes) {
  std::lock_guard lock(memory_mutex);
  require_free(device, bytes);
  device_stats[device].reserved_bytes[kAll].increase(bytes);
}

void unreserve(c10::DeviceIndex device, size_t bytes) {
  std::lock_guard lock(memory_mutex);
  device_stats[device].reserved_bytes[kAll].decrease(bytes);
}

c10::Storage fixed_storage(size_t bytes, c10::DataPtr data) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data)};
}

}  // namespace

class Pool {
 public:
  explicit Pool(c10::DeviceIndex device) : device_(device) {}
  ~Pool() { unreserve(device_, reserved_); }

  c10::DeviceIndex device() const { return device_; }

  // The smallest gap that fits, or a new segment.
  char* take(size_t bytes, Arena arena) {
    Gaps& gaps = gaps_[arena];
    auto best = gaps.end();
    for (auto gap = gaps.begin(); gap != gaps.end(); ++gap) {
      if (gap->second >= bytes && (best == gaps.end() || gap->second < best->second)) best = gap;
    }
    if (best == gaps.end()) best = grow(gaps, std::max(bytes, kSmallestSegment));
    auto [start, size] = *best;
    gaps.erase(best);
    if (size > bytes) gaps.emplace(start + bytes, size - bytes);
    return start;
  }

  void give_back(char* start, size_t bytes, Arena arena) {
    Gaps& gaps = gaps_[arena];
    auto gap = gaps.emplace(start, bytes).first;
    merge_with_next(gaps, gap);
    if (gap != gaps.begin()) merge_with_next(gaps, std::prev(gap));
  }

  // A block that `record_stream` has shown to another stream is not reused until the next capture.
  void withhold(char* start, size_t bytes, Arena arena) {
    withheld_.emplace_back(start, bytes, arena);
  }

  void release_withheld() {
    for (auto [start, bytes, arena] : std::exchange(withheld_, {})) give_back(start, bytes, arena);
  }

 private:
  using Gaps = std::map<char*, size_t>;

  Gaps::iterator grow(Gaps& gaps, size_t bytes) {
    reserve(device_, bytes);
    reserved_ += bytes;
    // The spare granule keeps the gaps of two segments from ever touching.
    segments_.push_back(machine.shapes_only ? blank_pages(bytes + kGranule)
                                            : c10::GetCPUAllocator()->allocate(bytes + kGranule));
    return gaps.emplace(static_cast<char*>(segments_.back().get()), bytes).first;
  }

  static void merge_with_next(Gaps& gaps, Gaps::iterator gap) {
    auto next = std::next(gap);
    if (next == gaps.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps.erase(next);
  }

  c10::DeviceIndex device_;
  size_t reserved_ = 0;
  std::vector<c10::DataPtr> segments_;
  std::map<Arena, Gaps> gaps_;
  std::vector<std::tuple<char*, size_t, Arena>> withheld_;
};

namespace {

// What a device pointer owns. Kernels see the same bytes through `host`.
struct Block {
  c10::Storage host;
  c10::DeviceIndex device;
  size_t charged;
  std::shared_ptr<Pool> pool;
  FreedFlag freed;
  Arena arena = kMainArena;
  bool used_on_other_streams = false;
};

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (block->charged == 0) return;
  std::lock_guard lock(memory_mutex);
  auto& stats = device_stats[block->device];
  stats.allocation[kAll].decrease(1);
  stats.allocated_bytes[kAll].decrease(block->charged);
  if (block->freed) *block->freed = true;
  auto* start = static_cast<char*>(block->host.mutable_data());
  if (!block->pool) {
    unreserve(block->device, block->charged);
  } else if (block->used_on_other_streams) {
    block->pool->withhold(start, block->charged, block->arena);
  } else {
    block->pool->give_back(start, block->charged, block->arena);
  }
}

c10::DataPtr device_pointer(Block block) {
  if (block.charged > 0) {
    std::lock_guard lock(memory_mutex);
    device_stats[block.device].allocation[kAll].increase(1);
    device_stats[block.device].allocated_bytes[kAll].increase(block.charged);
  }
  void* data = block.host.mutable_data();
  c10::Device device(kNPU, block.device);
  return {data, new Block(std::move(block)), free_block, device};
}

Block& block_of(const at::Tensor& tensor) {
  auto* block = tensor.storage().data_ptr().cast_context<Block>(free_block);
  TORCH_CHECK(block != nullptr, "This npu tensor's memory was not allocated by the simulator.");
  return *block;
}

c10::DataPtr take_from_pool(const std::shared_ptr<Pool>& pool, size_t bytes) {
  std::lock_guard lock(memory_mutex);
  char* data = pool->take(bytes, current_arena(pool->device()));
  auto release = [](void* owner) { delete static_cast<std::shared_ptr<Pool>*>(owner); };
  return {data, new std::shared_ptr<Pool>(pool), release, c10::Device(c10::kCPU)};
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    OwnTime own_time;
    const auto device = current_device();
    const size_t charged = rounded(bytes);
    const bool pooled = bytes > 0 && capture_pool && capture_pool->device() == device;
    if (!pooled) reserve(device, charged);
    c10::DataPtr data;
    if (machine.shapes_only) {
      data = pooled ? take_from_pool(capture_pool, charged) : blank_pages(bytes);
    } else if (!pooled && bytes >= kLargeBuffer) {
      data = poisoned_pages(bytes);
    } else {
      data = pooled ? take_from_pool(capture_pool, charged) : c10::GetCPUAllocator()->allocate(bytes);
      if (bytes > 0) std::memset(data.get(), kPoison, bytes);
    }
    return device_pointer({fixed_storage(bytes, std::move(data)), device, charged,
                           pooled ? capture_pool : nullptr, nullptr, current_arena(device)});
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  bool initialized() override { return true; }
  // Freed memory goes straight back to the host, and queued work keeps what it uses.
  void emptyCache(c10::MempoolId_t) override {}

  void recordStream(const c10::DataPtr& data, c10::Stream) override {
    if (auto* block = data.cast_context<Block>(free_block)) block->used_on_other_streams = true;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const auto index = index_of({kNPU, device});
    std::lock_guard lock(memory_mutex);
    return device_stats[index];
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    reset(device, &c10::CachingAllocator::Stat::reset_accumulated);
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    reset(device, &c10::CachingAllocator::Stat::reset_peak);
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const auto index = index_of({kNPU, device});
    std::lock_guard lock(memory_mutex);
    return {free_bytes(index), machine.memory_bytes};
  }

 private:
  static void reset(c10::DeviceIndex device, void (c10::CachingAllocator::Stat::*how)()) {
    auto& stats = device_stats[index_of({kNPU, device})];
    std::lock_guard lock(memory_mutex);
    for (auto* stat : {&stats.allocation, &stats.allocated_bytes, &stats.reserved_bytes}) {
      ((*stat)[kAll].*how)();
    }
  }
};

at::Tensor with_layout_of(const at::Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  if (model.is_conj()) impl->_set_conj(true);
  if (model.is_neg()) impl->_set_neg(true);
  return tensor;
}

at::Tensor device_tensor(const at::Tensor& model, Block block) {
  const size_t bytes = block.host.nbytes();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, device_pointer(std::move(block)),
                       device_allocator(), /*resizable=*/true);
  return with_layout_of(model, std::move(storage), kDeviceKeys);
}

}  // namespace

std::shared_ptr<Pool> find_pool(c10::MempoolId_t id, c10::DeviceIndex device) {
  std::lock_guard lock(memory_mutex);
  auto& known = pools[{id, device}];
  auto pool = known.lock();
  if (!pool) known = pool = std::make_shared<Pool>(device);
  return pool;
}

void allocate_from(std::shared_ptr<Pool> pool, c10::StreamId origin) {
  std::lock_guard lock(memory_mutex);
  if (pool) pool->release_withheld();
  capture_pool = std::move(pool);
  capture_origin = origin;
}

int64_t hold_outside_allocator(int device, int64_t bytes) {
  const auto index = index_of({kNPU, static_cast<c10::DeviceIndex>(device)});
  std::lock_guard lock(memory_mutex);
  if (bytes > 0) require_free(index, bytes);
  return held_outside[index] += bytes;
}

c10::DeviceAllocator* device_allocator() {
  static auto* allocator = new Allocator;
  return allocator;
}

void require_device_dtype(c10::ScalarType dtype) {
  require(dtype != c10::kDouble && dtype != c10::kComplexDouble,
          "the device has no float64, and would give float32 in its place", kDtypeSource);
  require(!c10::isFloat8Type(dtype), "A2 and A3 chips have no float8",
          "op-plugin's operator documents");
}

at::Tensor allocate_like(const at::Tensor& prototype, c10::DeviceIndex device) {
  require_device_dtype(prototype.scalar_type());
  c10::DeviceGuard guard(c10::Device(kNPU, device));
  if (!prototype.is_non_overlapping_and_dense()) {
    return at::detail::empty_generic(prototype.sizes(), device_allocator(), kDeviceKeys,
                                     prototype.scalar_type(), std::nullopt);
  }
  return at::detail::empty_strided_generic(prototype.sizes(), prototype.strides(),
                                           device_allocator(), kDeviceKeys,
                                           prototype.scalar_type());
}

at::Tensor host_alias(const at::Tensor& tensor) {
  return with_layout_of(tensor, tensor.is_cpu() ? tensor.storage() : block_of(tensor).host,
                        c10::DispatchKeySet(c10::DispatchKey::CPU));
}

at::Tensor adopt(const at::Tensor& result, c10::DeviceIndex device) {
  require_device_dtype(result.scalar_type());
  const size_t charged = rounded(result.storage().nbytes());
  reserve(device, charged);
  // A kernel that resized it would leave the device's pointer dangling.
  result.storage().unsafeGetStorageImpl()->set_resizable(false);
  return device_tensor(result, {result.storage(), device, charged, nullptr, nullptr});
}

at::Tensor weak_alias(const at::Tensor& tensor) {
  const Block& block = block_of(tensor);
  return device_tensor(tensor, {block.host, block.device, 0, block.pool, freed_flag(tensor)});
}

FreedFlag freed_flag(const at::Tensor& tensor) {
  std::lock_guard lock(memory_mutex);
  Block& block = block_of(tensor);
  if (!block.pool && !block.freed) block.freed = std::make_shared<std::atomic<bool>>(false);
  return block.freed;
}

}  // namespace npu
