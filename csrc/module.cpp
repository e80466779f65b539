// The device's Python interface.
#include <ATen/Context.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backend.h"
#include "counts.h"
#include "events.h"
#include "graphs.h"
#include "machine.h"
#include "memory.h"
#include "observer.h"

namespace py = pybind11;

// Takes any torch.Stream, without the compile time of PyTorch's own Python headers.
template <>
struct py::detail::type_caster<c10::Stream> {
  static constexpr auto name = const_name("torch.Stream");
  template <typename>
  using cast_op_type = c10::Stream;

  bool load(handle source, bool) {
    if (!hasattr(source, "stream_id")) return false;
    stream = c10::Stream::unpack3(source.attr("stream_id").cast<c10::StreamId>(),
                                  source.attr("device_index").cast<int>(), npu::kNPU);
    return true;
  }

  operator c10::Stream() const { return *stream; }

  std::optional<c10::Stream> stream;
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace npu;

  module.def("start", [](int devices, int64_t memory_bytes, int64_t stream_budget,
                         const std::vector<std::string>& launched,
                         const std::vector<std::string>& views) {
    machine = {devices, memory_bytes, stream_budget};
    register_backend(launched, views);
    // Until this has happened, PyTorch takes no pointer to be pinned.
    at::globalContext().lazyInitDevice(kNPU);
  });
  module.def("keep_shapes_only", [](int64_t memory_bytes) {
    machine.shapes_only = true;
    machine.memory_bytes = memory_bytes;
  });
  module.def("run_late", run_late);
  module.def("set_observer", set_observer);
  module.def("set_listener", set_listener);
  // Unlike a synchronise, it is no wait of the program's.
  module.def("finish_queued_work", [] {
    DeviceLock lock;
    for (Stream* stream : streams_of(current_device())) stream->drain();
  });
  module.def("streams_held_by_graphs", streams_held_by_graphs);
  module.def("in_own_time", [](py::handle function, py::handle args, py::handle kwargs) {
    OwnTime own_time;
    PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  });
  module.def("device_count", device_count);
  module.def("hold_outside_allocator", hold_outside_allocator);
  module.def("inside_launch", inside_launch);
  module.def("ai_cpu_kernels", [] { return ai_cpu_tally; });
  module.def("counts", [] {
    return std::map<std::string, int64_t>{
        {"host_waits", counts.host_waits},
        {"launches", counts.launches},
        {"eager_model_launches", counts.eager_model_launches},
        {"ai_cpu_kernels", counts.ai_cpu_kernels},
        {"collectives", counts.collectives},
        {"event_records", counts.event_records},
        {"graph_captures", counts.graph_captures},
        {"graph_replays", counts.graph_replays},
        {"graph_updates", counts.graph_updates},
        {"simulator_ns", counts.simulator_ns},
    };
  });

  py::class_<Graph>(module, "Graph", py::module_local())
      .def(py::init())
      .def("begin_capture", &Graph::begin_capture)
      .def("end_capture", &Graph::end_capture)
      .def("abandon_capture", &Graph::abandon_capture)
      .def("replay", &Graph::replay, py::call_guard<py::gil_scoped_release>())
      .def("reset", &Graph::reset);

  py::class_<TaskGroup, std::shared_ptr<TaskGroup>>(module, "TaskGroup", py::module_local());
  module.def("begin_task_group", begin_task_group);
  module.def("end_task_group", end_task_group);
  module.def("begin_task_update", begin_task_update, py::arg(), py::arg().none(false));
  module.def("end_task_update", end_task_update);

  // A torch.Event's id is the address that the device guard gave it, or 0 before any record.
  module.def("milliseconds_between", [](uintptr_t start, uintptr_t end) {
    TORCH_CHECK(start != 0 && end != 0, "Both events must have been recorded.");
    return reinterpret_cast<Event*>(start)->milliseconds_until(*reinterpret_cast<Event*>(end));
  });

  py::class_<ExternalEvent, std::shared_ptr<ExternalEvent>>(module, "ExternalEvent",
                                                            py::module_local())
      .def(py::init())
      .def("record", &ExternalEvent::record)
      .def("wait", &ExternalEvent::wait)
      .def("reset", &ExternalEvent::reset);
}
