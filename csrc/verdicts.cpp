#include "verdicts.h"

#include <pybind11/stl.h>

#include <unordered_map>

#include "observer.h"
#include "shapes.h"

namespace npu {
namespace {

// Prompts come in every length, so the forms never stop coming.
constexpr size_t kMostForms = 1 << 16;

Verdict ask_python_for_verdict(const c10::OperatorHandle& op, const Values& arguments) {
  pybind11::gil_scoped_acquire gil;
  KernelScope hidden_from_modes;
  const auto& name = op.operator_name();
  auto answer = pybind11::module_::import("vllm_ascend_mtp.simulator.aten")
                    .attr("verdict_on")(name.name, name.overload_name, python_list(arguments));
  const pybind11::object guard = answer.attr("guard");
  // Never released, because a graph's tasks may outlive the interpreter.
  return {answer.attr("ai_cpu").cast<std::vector<std::string>>(),
          guard.is_none() ? nullptr : guard.inc_ref().ptr()};
}

}  // namespace

Verdict verdict_on(const c10::OperatorHandle& op, const Values& arguments) {
  static auto& known = *new std::unordered_map<std::string, Verdict>;
  std::string signature = signature_of(op, arguments);
  if (auto found = known.find(signature); found != known.end()) return found->second;
  if (known.size() >= kMostForms) known.clear();
  return known.emplace(std::move(signature), ask_python_for_verdict(op, arguments)).first->second;
}

void call_guarded_kernel(const c10::OperatorHandle& op, Values& values, PyObject* guard) {
  if (guard == nullptr) return call_kernel(op, values);
  pybind11::gil_scoped_acquire gil;
  KernelScope scope;
  // The guard looks first, since the kernel may overwrite its arguments.
  const auto spoil = pybind11::handle(guard)(python_list(values));
  call_kernel(op, values);
  if (!spoil.is_none()) spoil(python_list(values));
}

}  // namespace npu
