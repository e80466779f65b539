// What each thread has asked of the device.
#pragma once

#include <cstdint>

namespace npu {

struct Counts {
  int64_t host_waits = 0;
  int64_t launches = 0;
  int64_t eager_model_launches = 0;
  int64_t collectives = 0;
  int64_t event_records = 0;
  int64_t graph_captures = 0;
  int64_t graph_replays = 0;
  int64_t graph_updates = 0;
};

inline thread_local Counts counts;

}  // namespace npu
