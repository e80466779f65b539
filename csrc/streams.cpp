#include "streams.h"

#include <Python.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "journal.h"
#include "machine.h"

namespace npu {
namespace {

constexpr int kPooledStreams = 32;
constexpr size_t kDeepestQueue = 4096;
constexpr unsigned kInterleaving = 4;

auto& device_mutex = *new std::recursive_mutex;
auto& all_streams = *new std::map<std::pair<int, c10::StreamId>, Stream>;
auto& host_clock_mutex = *new std::mutex;
auto& host_clock = *new Clock;
std::atomic<unsigned> streams_handed_out[kMaxDevices];
thread_local c10::StreamId current_stream_ids[kMaxDevices];
std::mt19937_64 dice;

bool one_time_in(unsigned times) { return dice() % times == 0; }

c10::Stream stream_handle(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNPU, device), id);
}

}  // namespace

Moment Clock::latest(const Stream& stream) const {
  auto found = ticks_.find(&stream);
  return {&stream, found == ticks_.end() ? 0 : found->second};
}

bool Clock::has_seen(Moment moment) const {
  return moment.tick == 0 || latest(*moment.stream).tick >= moment.tick;
}

void Clock::join(const Clock& other) {
  for (auto [stream, tick] : other.ticks_) ticks_[stream] = std::max(ticks_[stream], tick);
}

void Stream::submit(Step step) {
  queue_.push_back(std::move(step));
  if (!machine.late) return resume_all();
  catch_up([&] { return queue_.size() <= kDeepestQueue; });
  for (auto& [key, stream] : all_streams) {
    stream.catch_up([&] { return stream.hurried_steps_ == 0; });
  }
}

void Stream::hurry() {
  hurried_steps_ = queue_.size();
  catch_up([&] { return hurried_steps_ == 0; });
}

void Stream::catch_up(c10::function_ref<bool()> done) {
  if (!machine.late) return resume_all();
  while (!done()) {
    const bool moved = (one_time_in(kInterleaving) && step_any()) || step() || step_any();
    if (!moved) return;
  }
}

void Stream::drain() {
  catch_up([&] { return !stalled(); });
}

// Repeats, because a step that ran may be the record that another stream is stalled on.
void Stream::resume_all() {
  for (bool moved = true; moved;) {
    moved = false;
    for (auto& [key, stream] : all_streams) {
      while (stream.step()) moved = true;
    }
  }
}

bool Stream::step_any() {
  std::vector<Stream*> busy;
  for (auto& [key, stream] : all_streams) {
    if (stream.stalled()) busy.push_back(&stream);
  }
  std::ranges::shuffle(busy, dice);
  return std::ranges::any_of(busy, &Stream::step);
}

// Whether anything ran. A replay may get some way and then have to wait.
bool Stream::step() {
  if (queue_.empty()) return false;
  const Moment before = clock.latest(*this);
  // Off the queue while it runs, so that a step that throws is dropped.
  Step next = std::move(queue_.front());
  queue_.pop_front();
  running_lane = handle.id();
  if (next(*this)) {
    now();
    hurried_steps_ -= hurried_steps_ > 0;
  } else {
    queue_.push_front(std::move(next));
  }
  return clock.latest(*this).tick != before.tick;
}

bool Stream::follows(Moment moment) const {
  std::lock_guard lock(host_clock_mutex);
  return clock.has_seen(moment) || host_clock.has_seen(moment);
}

DeviceLock::DeviceLock() {
  if (device_mutex.try_lock()) return;
  PyThreadState* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  device_mutex.lock();
  if (thread != nullptr) PyEval_RestoreThread(thread);
}

DeviceLock::~DeviceLock() { device_mutex.unlock(); }

Stream& stream_of(c10::Stream handle) {
  return all_streams.try_emplace({handle.device_index(), handle.id()}, handle).first->second;
}

c10::Stream default_stream(c10::DeviceIndex device) { return stream_handle(device, 0); }

c10::Stream next_pooled_stream(c10::DeviceIndex device) {
  return stream_handle(device, 1 + streams_handed_out[device]++ % kPooledStreams);
}

c10::Stream current_stream(c10::DeviceIndex device) {
  return stream_handle(device, current_stream_ids[device]);
}

void set_current_stream(c10::Stream handle) {
  current_stream_ids[index_of(handle.device())] = handle.id();
}

std::vector<Stream*> streams_of(c10::DeviceIndex device) {
  std::vector<Stream*> streams;
  for (auto& [key, stream] : all_streams) {
    if (key.first == device) streams.push_back(&stream);
  }
  return streams;
}

void run_late(uint64_t seed) {
  DeviceLock lock;
  dice.seed(seed);
  machine.late = true;
}

std::mt19937_64& late_dice() { return dice; }

bool progresses_when_polled() { return machine.late && one_time_in(kInterleaving); }

void host_has_seen(const Clock& clock) {
  std::lock_guard lock(host_clock_mutex);
  host_clock.join(clock);
}

}  // namespace npu
