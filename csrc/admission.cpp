#include "admission.h"

#include <pybind11/pybind11.h>

#include <unordered_map>

#include "machine.h"
#include "pinned.h"
#include "rules.h"

namespace npu {
namespace {

constexpr size_t kIndicesArgument = 1;

Traits ask_python_about(const c10::OperatorHandle& op) {
  pybind11::gil_scoped_acquire gil;
  KernelScope hidden_from_modes;
  auto answer = pybind11::module_::import("vllm_ascend_mtp.simulator.traits")
                    .attr("traits_of")(op.operator_name().name, op.operator_name().overload_name);
  auto flag = [&](const char* name) { return answer.attr(name).cast<bool>(); };
  return {c10::toString(op.operator_name()),
          flag("aten"),
          flag("lacks_kernel"),
          flag("reads_on_host"),
          flag("model_work"),
          flag("product"),
          flag("needs_verdict"),
          flag("collective"),
          flag("in_place"),
          flag("copy"),
          flag("indexing"),
          answer.attr("size_argument").cast<int>(),
          answer.attr("generator_argument").cast<int>()};
}

Admission admit_copy(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  for (const auto* side : {&target, &source}) {
    if (!side->is_cpu()) require_device_dtype(side->scalar_type());
  }
  const auto device = (target.is_cpu() ? source : target).device().index();
  const auto& host = target.is_cpu() ? target : source;
  if (!host.is_cpu() || target.numel() == 0) return {device};
  if (!non_blocking) return {device, "a blocking copy"};
  // Scattered host memory is staged through a buffer that is not pinned.
  if (!is_pinned(host.const_data_ptr()) || !host.is_non_overlapping_and_dense()) {
    return {device, "a copy with host memory that is not pinned and dense"};
  }
  return {device};
}

}  // namespace

const Traits& traits_of(const c10::OperatorHandle& op) {
  static auto& known = *new std::unordered_map<c10::OperatorName, Traits>;
  auto found = known.find(op.operator_name());
  if (found == known.end()) found = known.emplace(op.operator_name(), ask_python_about(op)).first;
  return found->second;
}

Admission admit(const c10::OperatorHandle& op, const Traits& traits, const Values& arguments) {
  if (traits.lacks_kernel) {
    report(traits.name + " has no NPU kernel, and would fall back to the CPU", kKernelSource);
  }
  if (traits.copy) {
    return admit_copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
  }
  Admission admission;
  const bool size_given = traits.size_argument >= 0 && !arguments[traits.size_argument].isNone();
  if (traits.reads_on_host && !size_given) {
    admission.wait = "reading a value or a data-dependent shape";
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& formal = op.schema().arguments()[i];
    auto place = [&](c10::Device device) {
      if (device.type() == kNPU && admission.device < 0) admission.device = index_of(device);
      if (device.type() == kNPU && (!device.has_index() || device.index() == admission.device)) {
        return;
      }
      fail(c10::str("all arguments of ", traits.name, " must be on the same device, but '",
                    formal.name(), "' is on ", device),
           kPlacementSource);
    };
    if (arguments[i].isDevice()) place(arguments[i].toDevice());
    if (arguments[i].isGenerator()) place(arguments[i].toGenerator().device());
    const bool indices = traits.indexing && i == kIndicesArgument;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (indices && (tensor.scalar_type() == c10::kBool || tensor.scalar_type() == c10::kByte)) {
        admission.wait = "indexing with a boolean mask";
      }
      if (tensor.is_cpu() && indices) {
        admission.wait = "a blocking copy of host indices";
      } else if (!(tensor.is_cpu() && tensor.dim() == 0 && traits.aten && !is_written(formal))) {
        place(tensor.device());
        require_device_dtype(tensor.scalar_type());
      }
    });
  }
  if (admission.device < 0) admission.device = current_device();
  return admission;
}

}  // namespace npu
