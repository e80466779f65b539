#include "interleaving.h"

#include <algorithm>

namespace npu {
namespace {

// A race shows when one stream gets far ahead, so the favoured stream changes only now and then.
constexpr unsigned kMeanSpell = 32;

}  // namespace

std::vector<size_t> interleave(const std::vector<GraphStep>& steps) {
  // In the order of first use, so that a seed repeats a run wherever the streams lie in memory.
  std::vector<std::deque<size_t>> queues;
  std::map<const Stream*, size_t> queue_of;
  for (size_t place = 0; place < steps.size(); ++place) {
    const auto [entry, is_new] = queue_of.try_emplace(steps[place].stream, queues.size());
    if (is_new) queues.emplace_back();
    queues[entry->second].push_back(place);
  }

  std::vector<size_t> order;
  std::vector<bool> has_run(steps.size());
  auto is_ready = [&](const std::deque<size_t>& queue) {
    if (queue.empty()) return false;
    const auto& after = steps[queue.front()].after;
    return !after || has_run[*after];
  };
  while (order.size() < steps.size()) {
    if (order.empty() || late_dice()() % kMeanSpell == 0) std::ranges::shuffle(queues, late_dice());
    // Waits point backwards, so the earliest step that is left is always ready.
    auto& queue = *std::ranges::find_if(queues, is_ready);
    has_run[queue.front()] = true;
    order.push_back(queue.front());
    queue.pop_front();
  }
  return order;
}

}  // namespace npu
