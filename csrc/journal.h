// Tells Python what orders the host's calls and the streams' work, so that it can time them.
#pragma once

#include <cstdint>

#include "streams.h"

namespace npu {

// The stream whose work is running. Those that a graph forked are negative. Hold the device lock.
inline int64_t running_lane = 0;

// Names a point in a lane that another lane, or the host, may wait for.
uint64_t next_mark();

// Passes an entry of `clock/journal.py` to its listener, if there is one.
void note(const char* entry, uint64_t mark = 0);
bool is_noted();
// A step that does nothing else.
Step noting(const char* entry, uint64_t mark = 0);

// The host spends time on `call`, and what it queues on `stream` cannot start before then.
void note_call(const char* call, Stream& stream);
// The host waits for all that a drained stream has run.
void note_host_wait(const Stream& stream);

}  // namespace npu
