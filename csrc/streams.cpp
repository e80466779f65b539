#include "streams.h"

#include <Python.h>

#include <atomic>
#include <mutex>

#include "machine.h"

namespace npu {
namespace {

constexpr int kPooledStreams = 32;

auto& device_mutex = *new std::recursive_mutex;
auto& all_streams = *new std::map<std::pair<int, c10::StreamId>, Stream>;
auto& host_clock_mutex = *new std::mutex;
auto& host_clock = *new Clock;
std::atomic<unsigned> streams_handed_out[kMaxDevices];
thread_local c10::StreamId current_stream_ids[kMaxDevices];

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
  resume_all();
}

// Repeats, because a step that ran may be the record that another stream is stalled on.
void Stream::resume_all() {
  for (bool moved = true; moved;) {
    moved = false;
    for (auto& [key, stream] : all_streams) moved |= stream.stalled() && stream.resume();
  }
}

bool Stream::resume() {
  const Moment before = clock.latest(*this);
  while (!queue_.empty()) {
    // Off the queue while it runs, so that a step that throws is dropped.
    Step step = std::move(queue_.front());
    queue_.pop_front();
    if (!step(*this)) {
      queue_.push_front(std::move(step));
      break;
    }
    now();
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

void host_has_seen(const Clock& clock) {
  std::lock_guard lock(host_clock_mutex);
  host_clock.join(clock);
}

}  // namespace npu
