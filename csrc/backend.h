// Plugs the device into PyTorch as its PrivateUse1 backend.
#pragma once

#include <string>
#include <vector>

namespace npu {

// `launched` and `views` name ATen operators: those that are one launch, and those that only
// change a tensor's shape or storage.
void register_backend(const std::vector<std::string>& launched,
                      const std::vector<std::string>& views);

}  // namespace npu
