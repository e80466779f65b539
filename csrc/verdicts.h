// What CANN would make of a call, as simulator.aten tells it.
#pragma once

#include <pybind11/pybind11.h>

#include "task.h"

namespace npu {

struct Verdict {
  // A description of each kernel that would run on the AI CPU.
  std::vector<std::string> ai_cpu;
  // Null, or a Python function that knows for which values the result is promised.
  PyObject* guard = nullptr;
};

// Python is asked once for each form of a call, and may refuse it. Hold the device lock.
Verdict verdict_on(const c10::OperatorHandle& op, const Values& arguments);

// As `call_kernel`, after which `guard` poisons whatever is not promised.
void call_guarded_kernel(const c10::OperatorHandle& op, Values& values, PyObject* guard);

}  // namespace npu
