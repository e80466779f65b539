#include "observer.h"

#include "journal.h"

// From libtorch_python, without the compile time of its headers.
namespace torch::jit {
__attribute__((visibility("default"))) pybind11::object toPyObject(c10::IValue value);
}

namespace npu {
namespace {

auto& observer = *new pybind11::object;
auto& listener = *new pybind11::object;

}  // namespace

pybind11::list python_list(const Values& values) {
  pybind11::list list;
  for (const auto& value : values) list.append(torch::jit::toPyObject(value));
  return list;
}

void set_observer(pybind11::object callback) {
  observer = callback.is_none() ? pybind11::object() : std::move(callback);
}

void set_listener(pybind11::object callback) {
  listener = callback.is_none() ? pybind11::object() : std::move(callback);
}

bool is_observed() { return static_cast<bool>(observer); }

bool is_noted() { return static_cast<bool>(listener); }

void note(const char* entry, uint64_t mark) {
  if (!is_noted()) return;
  pybind11::gil_scoped_acquire gil;
  // Another thread may have stopped the journal before this one got the GIL.
  if (const pybind11::object current = listener) current(entry, running_lane, mark);
}

void observe(const c10::OperatorHandle& op, const Values& arguments, const Values& results) {
  pybind11::gil_scoped_acquire gil;
  note("run");
  KernelScope scope;
  const auto& name = op.operator_name();
  observer(name.name, name.overload_name, python_list(arguments), python_list(results));
}

}  // namespace npu
