#include "shapes.h"

#include <cstring>

namespace npu {
namespace {

constexpr int64_t kLargestComputed = 1 << 16;

template <typename Value>
void append(std::string& signature, const Value& value) {
  signature.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void append_value(std::string& signature, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const auto& tensor = value.toTensor();
    signature += !tensor.is_cpu() ? 'T' : tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 'W' : 'H';
    append(signature, tensor.scalar_type());
    append(signature, tensor.dim());
    for (const int64_t size : tensor.sizes()) append(signature, size);
    for (const int64_t stride : tensor.strides()) append(signature, stride);
  } else if (value.isList()) {
    append(signature += '[', value.toListRef().size());
    for (const auto& element : value.toListRef()) append_value(signature, element);
  } else if (value.isInt()) {
    append(signature += 'I', value.toInt());
  } else if (value.isDouble()) {
    append(signature += 'D', value.toDouble());
  } else if (value.isBool()) {
    append(signature += 'B', value.toBool());
  } else if (value.isNone() || value.isTensor() || value.isGenerator()) {
    signature += '-';
  } else {
    signature += c10::str(value, ';');
  }
}

bool is_small(const at::Tensor& tensor) { return tensor.numel() <= kLargestComputed; }

}  // namespace

std::string signature_of(const c10::OperatorHandle& op, const Values& arguments) {
  std::string signature;
  signature.reserve(256);
  append(signature, &op.schema());
  for (const auto& value : arguments) append_value(signature, value);
  return signature;
}

bool is_bookkeeping(const Task& task) {
  const std::string& name = task.op.operator_name().name;
  const bool copy = name == "aten::copy_";
  bool computed = name.starts_with("aten::");
  auto judge = [&](const at::Tensor& tensor) {
    computed &= is_small(tensor) && (copy || !tensor.is_floating_point());
  };
  for (const auto& value : task.arguments) for_each_tensor(value, judge);
  for (const auto& output : task.outputs) for_each_tensor(output, judge);
  return computed;
}

void pretend(const Task& task) {
  for (const auto& output : task.outputs) {
    if (output.defined() && is_small(output) && !output.is_floating_point()) {
      std::memset(output.mutable_data_ptr(), 0, output.nbytes());
    }
  }
}

}  // namespace npu
