// Decides whether the device accepts a call, and whether the host has to wait for it.
#pragma once

#include "task.h"

namespace npu {

// What simulator.traits says about an operator.
struct Traits {
  std::string name;
  bool aten = false;
  bool lacks_kernel = false;
  bool reads_on_host = false;
  bool model_work = false;
  bool product = false;
  bool needs_verdict = false;
  bool collective = false;
  bool in_place = false;
  bool copy = false;
  bool indexing = false;
  // The argument that, when given, spares the host from reading the output's size; or -1.
  int size_argument = -1;
  int generator_argument = -1;
};

const Traits& traits_of(const c10::OperatorHandle& op);

struct Admission {
  c10::DeviceIndex device = -1;
  // Why the host waits; null if it does not.
  const char* wait = nullptr;
};

Admission admit(const c10::OperatorHandle& op, const Traits& traits, const Values& arguments);

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

}  // namespace npu
