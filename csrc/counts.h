// What each thread has asked of the device.
#pragma once

#include <cstdint>
#include <ctime>
#include <map>
#include <string>
#include <vector>

namespace npu {

struct Counts {
  int64_t host_waits = 0;
  int64_t launches = 0;
  int64_t eager_model_launches = 0;
  int64_t ai_cpu_kernels = 0;
  int64_t collectives = 0;
  int64_t event_records = 0;
  int64_t graph_captures = 0;
  int64_t graph_replays = 0;
  int64_t graph_updates = 0;
  int64_t simulator_ns = 0;
};

inline thread_local Counts counts;
// The kernels of `ai_cpu_kernels`, by description.
inline thread_local std::map<std::string, int64_t> ai_cpu_tally;

inline void count_ai_cpu(const std::vector<std::string>& kernels) {
  counts.ai_cpu_kernels += kernels.size();
  for (const auto& kernel : kernels) ++ai_cpu_tally[kernel];
}

// While one lives, the thread's CPU time is the simulator's own. They nest.
class OwnTime {
 public:
  OwnTime() {
    if (depth_++ == 0) started_ = now();
  }
  OwnTime(const OwnTime&) = delete;
  ~OwnTime() {
    if (--depth_ == 0) counts.simulator_ns += now() - started_;
  }

 private:
  static int64_t now() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  }

  static inline thread_local int depth_ = 0;
  int64_t started_ = 0;
};

}  // namespace npu
