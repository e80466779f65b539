#include "observer.h"

// From libtorch_python, without the compile time of its headers.
namespace torch::jit {
__attribute__((visibility("default"))) pybind11::object toPyObject(c10::IValue value);
}

namespace npu {
namespace {

auto& observer = *new pybind11::object;

}  // namespace

pybind11::list python_list(const Values& values) {
  pybind11::list list;
  for (const auto& value : values) list.append(torch::jit::toPyObject(value));
  return list;
}

void set_observer(pybind11::object callback) {
  observer = callback.is_none() ? pybind11::object() : std::move(callback);
}

bool is_observed() { return static_cast<bool>(observer); }

void observe(const c10::OperatorHandle& op, const Values& arguments, const Values& results) {
  pybind11::gil_scoped_acquire gil;
  KernelScope scope;
  const auto& name = op.operator_name();
  observer(name.name, name.overload_name, python_list(arguments), python_list(results));
}

}  // namespace npu
