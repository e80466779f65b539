#include "journal.h"

#include <atomic>

namespace npu {

uint64_t next_mark() {
  static std::atomic<uint64_t> marks = 0;
  return ++marks;
}

Step noting(const char* entry, uint64_t mark) {
  return [=](Stream&) {
    note(entry, mark);
    return true;
  };
}

void note_call(const char* call, Stream& stream) {
  if (!is_noted()) return;
  const uint64_t mark = next_mark();
  note(call, mark);
  auto arrive = [mark](Stream& reached) {
    running_lane = reached.handle.id();
    note("wait", mark);
    return true;
  };
  // On a late device, a step more would stall a stream that the caller has just drained.
  stream.stalled() ? stream.submit(arrive) : void(arrive(stream));
}

void note_host_wait(const Stream& stream) {
  const uint64_t mark = next_mark();
  running_lane = stream.handle.id();
  note("record", mark);
  note("host wait", mark);
}

}  // namespace npu
