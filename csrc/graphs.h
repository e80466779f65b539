// ACL graphs: capture, replay, and the task groups that can be rewritten between replays.
#pragma once

#include <set>

#include "interleaving.h"
#include "streams.h"
#include "task.h"

namespace npu {

struct TaskGroup {
  std::vector<Task> tasks;
  Moment last_run;
  Moment last_update;
};

// What a capture leaves behind. A queued replay shares it, and so outlives a reset.
struct Recording {
  ~Recording();

  c10::DeviceIndex device = 0;
  std::shared_ptr<Pool> pool;
  std::vector<GraphStep> steps;
  bool forks = false;
  std::vector<std::shared_ptr<const Task>> fixed_tasks;
  std::vector<std::string> ai_cpu;
  int64_t collectives = 0;
  int64_t streams_held = 0;
};

struct Capture {
  bool includes(const Stream& stream) const { return clocks.contains(&stream); }

  uint64_t id;
  Stream* origin;
  std::shared_ptr<Recording> recording;
  // The streams taking part, each with the captured work that it is ordered after.
  std::map<const Stream*, Clock> clocks;
  std::set<std::string> communicators;
  std::shared_ptr<TaskGroup> open_group;
  std::optional<size_t> last_collective;
  // Whether the next step to be added holds a collective.
  bool adds_collective = false;
};

class Graph {
 public:
  // With `global`, other threads may not synchronise during the capture either.
  void begin_capture(c10::MempoolId_t pool, bool global);
  void end_capture();
  // Leaves capture mode after an error, keeping nothing.
  void abandon_capture();
  void replay();
  void reset();

 private:
  uint64_t capture_id_ = 0;
  std::shared_ptr<Recording> recording_;
};

int64_t streams_held_by_graphs();

// The capture under way, or null. Hold the device lock.
Capture* active_capture();
bool is_capturing(const Stream& stream);
void forbid_during_capture(const std::string& action);

// Whether a launch on `stream` runs here and now, or has to be frozen into a task.
bool runs_at_once(const Stream& stream);
// Whether a launch on `stream` goes into a graph, by capture or by update.
bool goes_into_graph(const Stream& stream);
// Sends work to the graph that `stream` is building, or else to its queue.
void enqueue(Stream& stream, Task task);
void enqueue(Stream& stream, Step step);
// Adds a step to the graph that `stream` is building, without ordering the capture by it.
// Returns its place in the graph, which a later step may name as `after`.
size_t add_to_graph(const Stream& stream, Step step, std::optional<size_t> after = {});
// Memory allocated during a capture is fresh again on each replay.
void poison_on_replay(const at::Tensor& tensor);

void begin_task_group(c10::Stream stream);
std::shared_ptr<TaskGroup> end_task_group(c10::Stream stream);
void begin_task_update(c10::Stream stream, std::shared_ptr<TaskGroup> group);
void end_task_update(c10::Stream stream);

}  // namespace npu
