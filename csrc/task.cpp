#include "task.h"

#include <cstring>

#include "admission.h"
#include "generator.h"
#include "machine.h"
#include "observer.h"
#include "pages.h"
#include "rules.h"
#include "shapes.h"
#include "verdicts.h"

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

bool is_half_product(const c10::OperatorHandle& op, const Values& values) {
  if (values.empty() || !values[0].isTensor() || !values[0].toTensor().is_cpu()) return false;
  const auto dtype = values[0].toTensor().scalar_type();
  if (dtype != c10::kBFloat16 && dtype != c10::kHalf) return false;
  // Mixed types are left for the kernel to refuse.
  return traits_of(op).product && std::ranges::all_of(values, [&](const auto& value) {
           return !value.isTensor() || !value.toTensor().defined() ||
                  value.toTensor().scalar_type() == dtype;
         });
}

// The cube unit sums in fp32 and rounds once. Most CPUs are also far faster that way.
void multiply_in_fp32(const c10::OperatorHandle& op, Values& values) {
  const auto dtype = values[0].toTensor().scalar_type();
  at::Tensor out;
  for (size_t i = 0; i < values.size(); ++i) {
    if (is_written(op.schema().arguments()[i])) out = values[i].toTensor();
    values[i] = map_tensors(values[i], [](const at::Tensor& half) { return half.to(c10::kFloat); });
  }
  op.callBoxed(values);
  const at::Tensor product = values[0].toTensor();
  values[0] = out.defined() ? out.resize_(product.sizes()).copy_(product) : product.to(dtype);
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
  if (is_half_product(op, values)) return multiply_in_fp32(op, values);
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
  call_guarded_kernel(op, values, guard);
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
