#include "launch.h"

#include <ATen/EmptyTensor.h>

#include <unordered_map>

#include "admission.h"
#include "counts.h"
#include "events.h"
#include "generator.h"
#include "graphs.h"
#include "journal.h"
#include "machine.h"
#include "observer.h"
#include "rules.h"
#include "shapes.h"
#include "verdicts.h"

namespace npu {
namespace {

at::Tensor scratch_like(const at::Tensor& tensor) {
  return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

// A call whose device tensors have been replaced by ones that a kernel can take.
class StandIns {
 public:
  using Replace = c10::function_ref<at::Tensor(const at::Tensor&, bool written)>;

  StandIns(const c10::OperatorHandle& op, const Values& arguments, c10::Device device,
           Replace replace) {
    values.reserve(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool written = is_written(op.schema().arguments()[i]);
      auto swap = [&](const at::Tensor& tensor) {
        pairs_.push_back({tensor, replace(tensor, written), written});
        return pairs_.back().stand_in;
      };
      values.push_back(arguments[i].isDevice() ? device : map_tensors(arguments[i], swap));
    }
  }

  // The argument that a kernel handed back as `result`, or null.
  const at::Tensor* original_of(const at::Tensor& result) const {
    for (const auto& pair : pairs_) {
      if (pair.stand_in.is_same(result) && (pair.written || !pair.original.is_cpu())) {
        return &pair.original;
      }
    }
    return nullptr;
  }

  // Gives each `out` argument the shape that the kernel gave its stand-in.
  void resize_outputs(bool copy_contents) const {
    for (const auto& [original, stand_in, written] : pairs_) {
      if (!written || original.sizes() == stand_in.sizes()) continue;
      KernelScope scope;
      original.resize_(stand_in.sizes());
      if (copy_contents) host_alias(original).copy_(stand_in.clone());
    }
  }

  // The arguments, and once the kernel has run, its results.
  Values values;

 private:
  struct Pair {
    at::Tensor original;
    at::Tensor stand_in;
    bool written;
  };
  c10::SmallVector<Pair, 6> pairs_;
};

Values run_now(const c10::OperatorHandle& op, const Traits& traits, const Values& arguments,
               PyObject* guard, c10::DeviceIndex device) {
  StandIns call(op, arguments, c10::kCPU, [](const at::Tensor& tensor, bool written) {
    if (tensor.is_cpu()) return tensor;
    // The kernel may grow an empty `out`, which it cannot do to device memory.
    return written && tensor.numel() == 0 ? scratch_like(tensor) : host_alias(tensor);
  });
  const Values observed = is_observed() ? call.values : Values();
  call_guarded_kernel(op, call.values, guard);
  if (is_observed()) observe(op, observed, call.values);
  call.resize_outputs(/*copy_contents=*/true);
  for (auto& value : call.values) {
    value = map_tensors(value, [&](const at::Tensor& result) {
      if (const auto* original = call.original_of(result)) return *original;
      if (traits.aten && result.storage().use_count() == 1) return adopt(result, device);
      // It may be a view of an argument, or something that a Python kernel keeps.
      auto output = allocate_like(result, device);
      KernelScope scope;
      host_alias(output).copy_(result);
      return output;
    });
  }
  return std::move(call.values);
}

at::Tensor meta_like(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

// A model's layers repeat the same calls, so each distinct one runs its Meta kernel once.
StandIns rehearse_once(const c10::OperatorHandle& op, const Values& arguments) {
  struct Rehearsal {
    std::vector<at::Tensor> stand_ins;
    Values results;
  };
  static auto& known = *new std::unordered_map<std::string, Rehearsal>;
  const std::string signature = signature_of(op, arguments);
  auto found = known.find(signature);
  if (found == known.end()) {
    Rehearsal first;
    first.results = StandIns(op, arguments, c10::kMeta, [&](const at::Tensor& tensor, bool) {
                      return first.stand_ins.emplace_back(meta_like(tensor));
                    }).values;
    call_kernel(op, first.results);
    found = known.emplace(signature, std::move(first)).first;
  }
  auto next = found->second.stand_ins.begin();
  StandIns call(op, arguments, c10::kMeta, [&](const at::Tensor&, bool) { return *next++; });
  call.values = found->second.results;
  return call;
}

// Finds the shapes of the results, with no effect on any argument.
StandIns rehearse(const c10::OperatorHandle& op, const Traits& traits, Values arguments) {
  if (traits.generator_argument >= 0) arguments[traits.generator_argument] = c10::IValue();
  if (machine.shapes_only) return rehearse_once(op, arguments);
  // ATen's Meta kernels are mostly Python, and far slower than a run on scratch outputs.
  if (traits.aten && traits.generator_argument < 0) {
    StandIns call(op, arguments, c10::kCPU, [](const at::Tensor& tensor, bool written) {
      return written ? scratch_like(tensor) : tensor.is_cpu() ? tensor : host_alias(tensor);
    });
    try {
      call_kernel(op, call.values);
      return call;
    } catch (const std::exception&) {
      // The inputs may not have been computed yet, and poison is a bad index.
    }
  }
  StandIns call(op, arguments, c10::kMeta,
                [](const at::Tensor& tensor, bool) { return meta_like(tensor); });
  call_kernel(op, call.values);
  return call;
}

// Allocates the results, unwritten, and notes in `task` where they are.
Values allocate_results(const Traits& traits, const Values& arguments, c10::DeviceIndex device,
                        Task& task) {
  if (traits.in_place) return Values(task.op.schema().returns().size(), arguments[0]);
  StandIns call = rehearse(task.op, traits, arguments);
  call.resize_outputs(/*copy_contents=*/false);
  for (auto& value : call.values) {
    value = map_tensors(value, [&](const at::Tensor& result) {
      const auto* original = call.original_of(result);
      auto output = original ? *original : allocate_like(result, device);
      task.outputs.push_back(original ? at::Tensor() : host_alias(output));
      return output;
    });
  }
  return std::move(call.values);
}

void freeze_arguments(const Traits& traits, const Values& arguments, Task& task) {
  auto freeze = [&](const at::Tensor& tensor, bool) {
    if (tensor.is_cpu() && !traits.copy) {
      KernelScope scope;
      auto scalar = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        scalar.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return scalar;
    }
    if (!tensor.is_cpu()) {
      if (auto freed = freed_flag(tensor)) task.memory.push_back(std::move(freed));
    }
    return host_alias(tensor);
  };
  task.arguments = StandIns(task.op, arguments, c10::kCPU, freeze).values;
  if (traits.collective) {
    task.communicator = std::ranges::find_if(arguments, &c10::IValue::isString)->toStringRef();
  }
}

Values run_later(const c10::OperatorHandle& op, const Traits& traits, const Values& arguments,
                 PyObject* guard, Stream& stream) {
  Task task{op, guard};
  Values results = allocate_results(traits, arguments, stream.handle.device_index(), task);
  freeze_arguments(traits, arguments, task);
  enqueue(stream, std::move(task));
  return results;
}

void choose_generator(c10::IValue& generator, const Stream& stream) {
  const auto& fallback = default_generator(stream.handle.device_index());
  if (generator.isNone()) generator = fallback;
  require(!is_capturing(stream) || generator.toGenerator() == fallback,
          "a graph draws only from the device's default generator", kGraphSource);
}

void count_launch(const c10::OperatorHandle& op, const Traits& traits) {
  const auto& returns = op.schema().returns();
  const bool scalar_read = !returns.empty() && returns[0].type() == c10::NumberType::get();
  if (scalar_read) return;
  ++counts.launches;
  counts.eager_model_launches += traits.model_work;
  counts.collectives += traits.collective;
}

}  // namespace

void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  DeviceLock lock;
  const Traits& traits = traits_of(op);
  Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const Admission admission = admit(op, traits, arguments);
  Stream& stream = stream_of(current_stream(admission.device));
  if (admission.wait != nullptr) {
    wait_for_stream(stream.handle, std::string(admission.wait) + " (" + traits.name + ")");
  }
  if (const int slot = traits.generator_argument; slot >= 0) {
    choose_generator(arguments[slot], stream);
  }
  const Verdict verdict = traits.needs_verdict ? verdict_on(op, arguments) : Verdict();
  if (is_capturing(stream)) {
    std::ranges::copy(verdict.ai_cpu, std::back_inserter(active_capture()->recording->ai_cpu));
  } else if (!goes_into_graph(stream)) {
    count_launch(op, traits);
    count_ai_cpu(verdict.ai_cpu);
    note_call("launch", stream);
  }
  // On shapes alone, or late, a call becomes a task too, unless the host waits for it.
  const bool awaited = admission.wait != nullptr;
  const bool direct = machine.shapes_only ? awaited && !traits.copy : awaited || !machine.late;
  Values results = runs_at_once(stream) && direct
                       ? run_now(op, traits, arguments, verdict.guard, admission.device)
                       : run_later(op, traits, arguments, verdict.guard, stream);
  if (traits.collective && !goes_into_graph(stream)) stream.hurry();
  std::ranges::move(results, std::back_inserter(*stack));
}

}  // namespace npu
