#include "events.h"

#include <chrono>

#include "counts.h"
#include "graphs.h"
#include "machine.h"
#include "rules.h"

namespace npu {
namespace {

void begin_host_wait(const std::string& action) {
  forbid_during_capture(action);
  ++counts.host_waits;
}

void finish_host_wait(bool finished, const Clock& clock, const std::string& action) {
  if (!finished) {
    fail(action + " would hang, behind a wait for an ExternalEvent that has not been recorded; "
                  "every replay needs one record for each of its events",
         kTaskGroupSource);
  }
  host_has_seen(clock);
}

void require_uncaptured(uint64_t capture_id) {
  require(capture_id == 0, "an event recorded in a capture means nothing outside that capture",
          kCaptureSource);
}

}  // namespace

struct Event::Mark {
  void catch_up() {
    DeviceLock lock;
    stream->catch_up([&] { return reached.load(); });
  }

  const uint64_t id = next_mark();
  Stream* stream = nullptr;
  uint64_t capture_id = 0;
  size_t place_in_graph = 0;
  std::atomic<bool> reached = false;
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

void Event::record(c10::Stream handle) {
  DeviceLock lock;
  Stream& stream = stream_of(handle);
  mark_ = std::make_shared<Mark>();
  mark_->stream = &stream;
  if (is_capturing(stream)) {
    // No replay reaches this mark: the order of its steps already respects the event.
    require(!active_capture()->open_group, "only operator launches may go in a task group",
            kTaskGroupSource);
    mark_->capture_id = active_capture()->id;
    mark_->clock = active_capture()->clocks[&stream];
    mark_->place_in_graph = add_to_graph(stream, noting("record", mark_->id));
    return;
  }
  ++counts.event_records;
  note_call("event", stream);
  enqueue(stream, [mark = mark_](Stream& reached) {
    note("record", mark->id);
    mark->clock = reached.clock;
    mark->time = std::chrono::steady_clock::now();
    return mark->reached = true;
  });
}

void Event::block(c10::Stream handle) const {
  DeviceLock lock;
  Stream& stream = stream_of(handle);
  if (Capture* capture = active_capture(); capture && capture->id == mark_->capture_id) {
    capture->clocks[&stream].join(mark_->clock);
    add_to_graph(stream, noting("wait", mark_->id), mark_->place_in_graph);
    return;
  }
  require_uncaptured(mark_->capture_id);
  require(!is_capturing(stream),
          "a capturing stream can wait for work outside the capture only with an ExternalEvent",
          kCaptureSource);
  note_call("event", stream);
  enqueue(stream, [mark = mark_](Stream& waiting) {
    if (!mark->reached) return false;
    note("wait", mark->id);
    waiting.clock.join(mark->clock);
    return true;
  });
}

bool Event::query() const {
  forbid_during_capture("querying an event");
  require_uncaptured(mark_->capture_id);
  if (!mark_->reached && machine.late) {
    DeviceLock lock;
    if (progresses_when_polled()) mark_->catch_up();
  }
  if (!mark_->reached) return false;
  host_has_seen(mark_->clock);
  return true;
}

void Event::synchronize() const {
  const std::string action = "synchronising an event";
  begin_host_wait(action);
  require_uncaptured(mark_->capture_id);
  // Even on a prompt device, another thread may be running the work ahead of the record.
  if (!mark_->reached) mark_->catch_up();
  finish_host_wait(mark_->reached, mark_->clock, action);
  note("host wait", mark_->id);
  note("wake");
}

double Event::milliseconds_until(const Event& end) const {
  TORCH_CHECK(query() && end.query(), "Both events must have completed.");
  return std::chrono::duration<double, std::milli>(end.mark_->time - mark_->time).count();
}

void ExternalEvent::record(c10::Stream handle) {
  DeviceLock lock;
  if (!is_capturing(stream_of(handle))) {
    ++counts.event_records;
    note_call("event", stream_of(handle));
  }
  enqueue(stream_of(handle), [self = shared_from_this()](Stream& stream) {
    require(stream.follows(self->last_reset_),
            "a record must not overtake the previous replay, whose reset would erase it; make "
            "its stream wait for the stream that replayed",
            kTaskGroupSource);
    stream.now();
    self->recorded_ = stream.clock;
    note("record", self->mark_);
    return self->set_ = true;
  });
}

void ExternalEvent::wait(c10::Stream handle) {
  DeviceLock lock;
  enqueue(stream_of(handle), [self = shared_from_this()](Stream& stream) {
    if (!self->set_) return false;
    stream.clock.join(self->recorded_);
    note("wait", self->mark_);
    return true;
  });
}

void ExternalEvent::reset(c10::Stream handle) {
  DeviceLock lock;
  enqueue(stream_of(handle), [self = shared_from_this()](Stream& stream) {
    self->set_ = false;
    self->last_reset_ = stream.now();
    return true;
  });
}

void wait_for_stream(c10::Stream handle, const std::string& action) {
  begin_host_wait(action);
  DeviceLock lock;
  Stream& stream = stream_of(handle);
  stream.drain();
  require(!goes_into_graph(stream), "the host cannot wait for a stream that is building a graph",
          kCaptureSource);
  finish_host_wait(!stream.stalled(), stream.clock, action);
  note_host_wait(stream);
  note("wake");
}

void wait_for_device(c10::DeviceIndex device) {
  const std::string action = "synchronising the device";
  begin_host_wait(action);
  DeviceLock lock;
  for (Stream* stream : streams_of(device)) {
    stream->drain();
    finish_host_wait(!stream->stalled(), stream->clock, action);
    note_host_wait(*stream);
  }
  note("wake");
}

bool query_stream(c10::Stream handle) {
  forbid_during_capture("querying a stream");
  DeviceLock lock;
  Stream& stream = stream_of(handle);
  if (progresses_when_polled()) stream.drain();
  if (stream.stalled()) return false;
  host_has_seen(stream.clock);
  return true;
}

}  // namespace npu
