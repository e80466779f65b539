#include "task.h"

#include <cstring>

#include "generator.h"
#include "machine.h"
#include "observer.h"
#include "pages.h"
#include "rules.h"
#include "shapes.h"

namespace npu {
namespace {

using TorchFunction = at::impl::PythonTorchFunctionTLS;

thread_local int kernel_depth = 0;

void store(const at::Tensor& result, const at::Tensor& output, const c10::OperatorHandle& op) {
  TORCH_CHECK(result.sizes() == output.sizes() && result.dtype() == output.dtype(),
              op.operator_name(), " gave ", result.dtype(), result.sizes(), " where ",
              output.dtype(), output.sizes(), " was set aside for it.");
  if (result.strides() != output.strides()) {
    output.copy_(result);
  } else if (result.numel() > 0) {
    std::memmove(output.mutable_data_ptr(), result.const_data_ptr(), result.nbytes());
  }
}

}  // namespace

KernelScope::KernelScope()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set),
      torch_function_(TorchFunction::get_disabled_state()) {
  TorchFunction::set_disabled_state(at::impl::ALL_DISABLED);
  ++kernel_depth;
}

KernelScope::~KernelScope() {
  --kernel_depth;
  TorchFunction::set_disabled_state(torch_function_);
}

bool inside_launch() { return kernel_depth > 0; }

c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const auto& element : value.toListRef()) mapped.push_back(map_tensors(element, replace));
  return mapped;
}

void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (const auto& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

void call_kernel(const c10::OperatorHandle& op, Values& values) {
  for (auto& value : values) {
    if (value.isGenerator() && value.toGenerator().device().type() == kNPU) {
      value = next_host_generator(value.toGenerator());
    }
  }
  KernelScope scope;
  static const auto zero = c10::Dispatcher::singleton().findSchemaOrThrow("aten::zero_", "");
  if (op == zero && zero_pages(values[0].toTensor())) return;
  op.callBoxed(values);
}

void Task::run() const {
  if (machine.shapes_only && !is_bookkeeping(*this)) {
    pretend(*this);
  } else {
    compute();
  }
  if (is_observed()) observe(op, arguments, Values(outputs.begin(), outputs.end()));
}

void Task::compute() const {
  Values values = arguments;
  call_kernel(op, values);
  if (outputs.empty()) return;
  KernelScope scope;
  size_t next = 0;
  for (const auto& value : values) {
    for_each_tensor(value, [&](const at::Tensor& result) {
      const auto& output = outputs.at(next++);
      if (output.defined()) store(result, output, op);
    });
  }
}

void Task::require_memory_alive() const {
  for (const auto& freed : memory) {
    if (*freed) {
      fail(c10::str("a graph freezes addresses, but a tensor that ", op.operator_name(),
                    " was captured with has been freed"),
           kGraphSource);
    }
  }
}

}  // namespace npu
