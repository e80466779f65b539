// Everything that waits: a stream for an event, and the host for the device.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "journal.h"
#include "streams.h"

namespace npu {

class Event {
 public:
  void record(c10::Stream stream);
  void block(c10::Stream stream) const;
  bool query() const;
  void synchronize() const;
  double milliseconds_until(const Event& end) const;

 private:
  // One record. A wait refers to the latest one at the time that it was issued.
  struct Mark;
  std::shared_ptr<Mark> mark_;
};

// A flag that may be awaited before it is recorded, from inside a graph.
class ExternalEvent : public std::enable_shared_from_this<ExternalEvent> {
 public:
  void record(c10::Stream stream);
  void wait(c10::Stream stream);
  void reset(c10::Stream stream);

 private:
  const uint64_t mark_ = next_mark();
  bool set_ = false;
  Clock recorded_;
  Moment last_reset_;
};

// `action` says in an error what the host was doing.
void wait_for_stream(c10::Stream stream, const std::string& action);
void wait_for_device(c10::DeviceIndex device);
bool query_stream(c10::Stream stream);

}  // namespace npu
