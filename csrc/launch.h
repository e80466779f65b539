// The one kernel behind every operator: it relabels device tensors and runs the CPU's kernel.
#pragma once

#include "task.h"

namespace npu {

void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace npu
