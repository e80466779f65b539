// How the device reports a broken hardware rule.
#pragma once

#include <string>

namespace npu {

inline constexpr const char* kGraphSource = "torch_npu/csrc/core/npu/NPUGraph.cpp";
inline constexpr const char* kCaptureSource = "CANN runtime API, aclmdlRICaptureBegin";
inline constexpr const char* kTaskGroupSource = "torch_npu/npu/graphs.py";
inline constexpr const char* kDtypeSource = "torch_npu/csrc/aten/common/ToKernelNpu.cpp";
inline constexpr const char* kKernelSource =
    "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml";
inline constexpr const char* kPlacementSource = "PyTorch's device check";

// Raises simulator.rules.ContractError, so that Python sees one error type.
[[noreturn]] void fail(const std::string& rule, const char* source);

// For a rule that the simulator can run on past. It raises too, unless errors are being collected.
void report(const std::string& rule, const char* source);

inline void require(bool condition, const char* rule, const char* source) {
  if (!condition) fail(rule, source);
}

}  // namespace npu
