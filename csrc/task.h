// A launch that has been frozen, to run later or many times.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/FunctionRef.h>

#include "memory.h"

using PyObject = struct _object;

namespace npu {

using Values = std::vector<c10::IValue>;

// Inside it, operators run on the host, unseen by autograd, autocast and Python's modes.
class KernelScope {
 public:
  KernelScope();
  KernelScope(const KernelScope&) = delete;
  ~KernelScope();

 private:
  c10::InferenceMode inference_;
  c10::impl::ForceDispatchKeyGuard keys_;
  at::impl::TorchFunctionDisabledState torch_function_;
};

bool inside_launch();

// Replaces each defined tensor in `value`, which may be a list.
c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace);
void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit);

// Runs the CPU or Meta kernel, leaving its results in place of its arguments.
void call_kernel(const c10::OperatorHandle& op, Values& values);

struct Task {
  void run() const;
  void compute() const;
  void require_memory_alive() const;

  c10::OperatorHandle op;
  // As in `Verdict`.
  PyObject* guard = nullptr;
  // Host aliases of the device tensors, and copies of everything else.
  Values arguments;
  // Where each tensor result goes; undefined where the result is one of the arguments.
  std::vector<at::Tensor> outputs;
  std::vector<FreedFlag> memory;
  // The name of a collective's communicator; otherwise empty.
  std::string communicator;
};

}  // namespace npu
