// The steps of a graph, and the orders in which the hardware could run them.
#pragma once

#include <optional>
#include <vector>

#include "streams.h"

namespace npu {

struct GraphStep {
  Step run;
  // The stream that it was captured on. Steps of one stream keep their order.
  const Stream* stream;
  // The place of an earlier step, on any stream, that it waits for.
  std::optional<size_t> after;
};

// The places of all the steps, in a random order that respects their streams and their waits.
std::vector<size_t> interleave(const std::vector<GraphStep>& steps);

}  // namespace npu
