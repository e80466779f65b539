#include "rules.h"

#include <pybind11/pybind11.h>

namespace npu {

void fail(const std::string& rule, const char* source) {
  pybind11::gil_scoped_acquire gil;
  auto type = pybind11::module_::import("vllm_ascend_mtp.simulator.rules").attr("ContractError");
  PyErr_SetObject(type.ptr(), type(rule, source).ptr());
  throw pybind11::error_already_set();
}

void report(const std::string& rule, const char* source) {
  pybind11::gil_scoped_acquire gil;
  auto rules = pybind11::module_::import("vllm_ascend_mtp.simulator.rules");
  rules.attr("report")(rules.attr("ContractError")(rule, source));
}

}  // namespace npu
