// Shows Python each operator that the device runs, eagerly or in a replay.
#pragma once

#include <pybind11/pybind11.h>

#include "task.h"

namespace npu {

pybind11::list python_list(const Values& values);

// Called with the operator's name, overload, arguments and results. None turns it off.
void set_observer(pybind11::object observer);
// Called with each entry of the journal: its name, the running lane and its mark.
void set_listener(pybind11::object listener);
bool is_observed();
void observe(const c10::OperatorHandle& op, const Values& arguments, const Values& results);

}  // namespace npu
