// The shapes-only mode: of all the work, only bookkeeping on small integer tensors is done.
#pragma once

#include "task.h"

namespace npu {

// Equal for two calls whose results must have the same shapes.
std::string signature_of(const c10::OperatorHandle& op, const Values& arguments);

// Lengths and positions steer the host and size the traffic, so they are still computed.
bool is_bookkeeping(const Task& task);

// Stands in for a task's kernel. Its small integer results become 0, which indexes anything.
void pretend(const Task& task);

}  // namespace npu
