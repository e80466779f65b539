// Streams. Work runs as it is submitted, unless a wait has stalled its stream or the device is late.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <deque>
#include <functional>
#include <map>
#include <random>

#include "counts.h"

namespace npu {

class Stream;

// One piece of a stream's work. It returns false, and is tried again, while it has to wait.
using Step = std::function<bool(Stream&)>;

// Running everything at once hides races, so order is tracked apart, with vector clocks.
struct Moment {
  const Stream* stream = nullptr;
  uint64_t tick = 0;
};

class Clock {
 public:
  Moment advance(const Stream& stream) { return {&stream, ++ticks_[&stream]}; }
  Moment latest(const Stream& stream) const;
  bool has_seen(Moment moment) const;
  void join(const Clock& other);

 private:
  std::map<const Stream*, uint64_t> ticks_;
};

class Stream {
 public:
  explicit Stream(c10::Stream handle) : handle(handle) {}

  bool stalled() const { return !queue_.empty(); }
  void submit(Step step);
  // Runs work until `done`, or until nothing can run. A late device does little more than it must.
  void catch_up(c10::function_ref<bool()> done);
  void drain();
  // Other ranks wait for the work queued so far, so even a late device runs it as soon as it can.
  void hurry();
  // Whether the hardware is bound to run this stream's next work after `moment`.
  bool follows(Moment moment) const;
  Moment now() { return clock.advance(*this); }

  const c10::Stream handle;
  Clock clock;

 private:
  static void resume_all();
  static bool step_any();
  bool step();

  std::deque<Step> queue_;
  size_t hurried_steps_ = 0;
};

// Guards every stream and graph. Kernels take the GIL under it, so it is awaited without the GIL.
class DeviceLock {
 public:
  DeviceLock();
  DeviceLock(const DeviceLock&) = delete;
  ~DeviceLock();

 private:
  OwnTime own_time_;
};

Stream& stream_of(c10::Stream handle);
c10::Stream default_stream(c10::DeviceIndex device);
c10::Stream next_pooled_stream(c10::DeviceIndex device);
c10::Stream current_stream(c10::DeviceIndex device);
void set_current_stream(c10::Stream handle);
std::vector<Stream*> streams_of(c10::DeviceIndex device);

// From now on work waits until something needs it, and `seed` decides how streams interleave.
void run_late(uint64_t seed);
// What a late device draws its choices from. Hold the device lock.
std::mt19937_64& late_dice();
// Whether a late device gets on with the work that the host asks after.
bool progresses_when_polled();

// Whatever the host has seen finish comes before all that it submits afterwards.
void host_has_seen(const Clock& clock);

}  // namespace npu
