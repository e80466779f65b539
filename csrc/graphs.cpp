#include "graphs.h"

#include <cstring>
#include <utility>

#include "counts.h"
#include "journal.h"
#include "machine.h"
#include "rules.h"

namespace npu {
namespace {

struct Update {
  std::shared_ptr<TaskGroup> group;
  std::vector<Task> tasks;
};

auto& capture = *new std::optional<Capture>;
auto& open_updates = *new std::map<const Stream*, Update>;
uint64_t captures_begun = 0;
std::atomic<int64_t> streams_in_graphs[kMaxDevices];
// Kept apart from `capture`, so that waiting for an event needs no lock.
std::atomic<bool> capturing_globally = false;
thread_local bool capturing_here = false;

Capture leave_capture() {
  Capture finished = std::move(*capture);
  capture.reset();
  capturing_globally = capturing_here = false;
  allocate_from(nullptr);
  return finished;
}

void hold_streams(Recording& recording, int64_t streams) {
  auto& held = streams_in_graphs[recording.device];
  if (held + streams > machine.stream_budget) {
    report(c10::str("a device has ", machine.stream_budget, " streams; live graphs hold ",
                    held.load(), " and this one needs ", streams,
                    " (one for each stream and communicator in it)"),
           "CANN runtime error 207008");
  }
  held += recording.streams_held = streams;
}

Step run_group(std::shared_ptr<TaskGroup> group) {
  return [group = std::move(group)](Stream& stream) {
    require(stream.follows(group->last_update),
            "a replay must wait for the update of its task group, on an ExternalEvent recorded "
            "after the update",
            kTaskGroupSource);
    group->last_run = stream.now();
    for (const auto& task : group->tasks) {
      task.require_memory_alive();
      task.run();
    }
    return true;
  };
}

Step rewrite_group(Update update) {
  return [update = std::move(update)](Stream& stream) mutable {
    require(stream.follows(update.group->last_run),
            "a task update must not overtake the previous replay; make its stream wait for the "
            "stream that replayed",
            kTaskGroupSource);
    update.group->tasks = std::move(update.tasks);
    update.group->last_update = stream.now();
    return true;
  };
}

std::string operators_of(const std::vector<Task>& tasks) {
  std::string names;
  for (const auto& task : tasks) {
    names += (names.empty() ? "" : ", ") + c10::toString(task.op.operator_name());
  }
  return "[" + names + "]";
}

}  // namespace

Recording::~Recording() { streams_in_graphs[device] -= streams_held; }

void Graph::begin_capture(c10::MempoolId_t pool, bool global) {
  DeviceLock lock;
  Stream& stream = stream_of(current_stream(current_device()));
  require(capture_id_ == 0, "a graph object is captured once; make a new one", kGraphSource);
  require(!capture, "only one capture may be under way at a time", kGraphSource);
  require(stream.handle.id() != 0, "a graph cannot be captured on the default stream",
          kGraphSource);
  auto recording = std::make_shared<Recording>();
  recording->device = current_device();
  recording->pool = find_pool(pool, recording->device);
  recording->steps.push_back({noting("graph"), &stream, {}});
  allocate_from(recording->pool, stream.handle.id());
  capture_id_ = ++captures_begun;
  capture = Capture{capture_id_, &stream, std::move(recording), {{&stream, {}}}, {}, nullptr, {}};
  capturing_globally = global;
  capturing_here = true;
}

void Graph::end_capture() {
  DeviceLock lock;
  require(capturing_here && capture->id == capture_id_, "capture_end needs a capture_begin",
          kGraphSource);
  Capture finished = leave_capture();
  require(finished.origin->handle == current_stream(current_device()),
          "a capture must end on the stream that it began on", kGraphSource);
  require(!finished.open_group, "a task group must end before its capture does", kTaskGroupSource);
  for (const auto& [stream, clock] : finished.clocks) {
    require(finished.clocks[finished.origin].has_seen(clock.latest(*stream)),
            "a stream forked during a capture must be joined before the capture ends",
            kCaptureSource);
  }
  hold_streams(*finished.recording, finished.clocks.size() + finished.communicators.size());
  finished.recording->forks = finished.clocks.size() > 1;
  recording_ = std::move(finished.recording);
  ++counts.graph_captures;
}

void Graph::abandon_capture() {
  DeviceLock lock;
  if (capturing_here && capture->id == capture_id_) leave_capture();
}

void Graph::replay() {
  DeviceLock lock;
  require(recording_ != nullptr, "a replay needs a successful capture", kGraphSource);
  forbid_during_capture("replaying a graph");
  for (const auto& task : recording_->fixed_tasks) task->require_memory_alive();
  ++counts.graph_replays;
  ++counts.launches;
  count_ai_cpu(recording_->ai_cpu);
  counts.collectives += recording_->collectives;
  Stream& stream = stream_of(current_stream(recording_->device));
  note_call("replay", stream);
  // Left empty, it is the order of capture.
  std::vector<size_t> order;
  if (machine.late && recording_->forks) order = interleave(recording_->steps);
  enqueue(stream, [recording = recording_, order = std::move(order),
                   next = size_t{0}](Stream& stream) mutable {
    for (; next < recording->steps.size(); ++next) {
      running_lane = stream.handle.id();
      if (!recording->steps[order.empty() ? next : order[next]].run(stream)) return false;
    }
    return true;
  });
  if (recording_->collectives > 0) stream.hurry();
}

void Graph::reset() {
  DeviceLock lock;
  recording_.reset();
}

int64_t streams_held_by_graphs() { return streams_in_graphs[current_device()]; }

Capture* active_capture() { return capture ? &*capture : nullptr; }

bool is_capturing(const Stream& stream) { return capture && capture->includes(stream); }

void forbid_during_capture(const std::string& action) {
  if (capturing_here || capturing_globally) {
    fail(action + " is illegal during a graph capture", kCaptureSource);
  }
}

bool goes_into_graph(const Stream& stream) {
  return is_capturing(stream) || open_updates.contains(&stream);
}

bool runs_at_once(const Stream& stream) {
  if (goes_into_graph(stream)) return false;
  require(!capturing_here,
          "work on a stream that has not joined the capture would be left out of the graph",
          kCaptureSource);
  return !stream.stalled();
}

void enqueue(Stream& stream, Task task) {
  if (auto update = open_updates.find(&stream); update != open_updates.end()) {
    update->second.tasks.push_back(std::move(task));
    return;
  }
  if (is_capturing(stream) && !task.communicator.empty()) {
    ++capture->recording->collectives;
    capture->communicators.insert(task.communicator);
    capture->adds_collective = true;
  }
  if (is_capturing(stream) && capture->open_group) {
    capture->open_group->tasks.push_back(std::move(task));
    return;
  }
  auto fixed = std::make_shared<const Task>(std::move(task));
  if (is_capturing(stream)) capture->recording->fixed_tasks.push_back(fixed);
  enqueue(stream, [fixed](Stream&) {
    fixed->run();
    return true;
  });
}

void enqueue(Stream& stream, Step step) {
  require(!open_updates.contains(&stream) && !(is_capturing(stream) && capture->open_group),
          "only operator launches may go in a task group", kTaskGroupSource);
  if (!is_capturing(stream)) return stream.submit(std::move(step));
  capture->clocks[&stream].advance(stream);
  if (!std::exchange(capture->adds_collective, false)) {
    add_to_graph(stream, std::move(step));
    return;
  }
  // A simulated collective blocks its process, so all ranks must keep theirs in one order.
  capture->last_collective = add_to_graph(stream, std::move(step), capture->last_collective);
}

size_t add_to_graph(const Stream& stream, Step step, std::optional<size_t> after) {
  if (&stream != capture->origin) {
    step = [forked = -stream.handle.id() - 1, step = std::move(step)](Stream& replaying) {
      running_lane = forked;
      return step(replaying);
    };
  }
  auto& steps = capture->recording->steps;
  steps.push_back({std::move(step), &stream, after});
  return steps.size() - 1;
}

void poison_on_replay(const at::Tensor& tensor) {
  if (!capturing_here || tensor.numel() == 0 || machine.shapes_only) return;
  DeviceLock lock;
  const Stream& stream = stream_of(current_stream(tensor.device().index()));
  add_to_graph(stream, [bytes = host_alias(tensor).storage()](Stream&) {
    std::memset(bytes.mutable_data(), kPoison, bytes.nbytes());
    return true;
  });
}

void begin_task_group(c10::Stream stream) {
  DeviceLock lock;
  require(is_capturing(stream_of(stream)), "a task group needs a stream that is capturing",
          kTaskGroupSource);
  require(!capture->open_group, "task groups do not nest", kTaskGroupSource);
  capture->open_group = std::make_shared<TaskGroup>();
}

std::shared_ptr<TaskGroup> end_task_group(c10::Stream stream) {
  DeviceLock lock;
  require(is_capturing(stream_of(stream)) && capture->open_group,
          "graph_task_group_end needs a graph_task_group_begin", kTaskGroupSource);
  auto group = std::exchange(capture->open_group, nullptr);
  enqueue(stream_of(stream), run_group(group));
  return group;
}

void begin_task_update(c10::Stream handle, std::shared_ptr<TaskGroup> group) {
  DeviceLock lock;
  const Stream& stream = stream_of(handle);
  require(!is_capturing(stream), "a task update needs a stream that is not capturing",
          kTaskGroupSource);
  require(open_updates.try_emplace(&stream, Update{std::move(group), {}}).second,
          "task updates do not nest", kTaskGroupSource);
}

void end_task_update(c10::Stream handle) {
  DeviceLock lock;
  Stream& stream = stream_of(handle);
  auto entry = open_updates.extract(&stream);
  require(!entry.empty(), "graph_task_update_end needs a graph_task_update_begin",
          kTaskGroupSource);
  Update& update = entry.mapped();
  if (!std::ranges::equal(update.tasks, update.group->tasks, {}, &Task::op, &Task::op)) {
    fail(c10::str("a task update must launch, on its own stream, the operators that were "
                  "captured: ",
                  operators_of(update.group->tasks), ", not ", operators_of(update.tasks)),
         kTaskGroupSource);
  }
  counts.graph_updates += update.tasks.size();
  for (size_t task = 0; task < update.tasks.size(); ++task) note_call("update", stream);
  stream.submit(rewrite_group(std::move(update)));
}

}  // namespace npu
