#include "state_updates.h"

#include <algorithm>

#include "require.h"

namespace ferrule {
namespace {

constexpr const char* kBadCheckpoint = "a checkpoint is outside the pool";

// The live state goes first, so that a CPU advances it in place.
void store_live(StateUpdate& update, int req_index) {
  std::shift_right(update.targets, update.targets + kMostTargets, 1);
  update.targets[0] = req_index;
}

}  // namespace

StateUpdateBuilder::StateUpdateBuilder(const Limits& limits)
    : live_entries_(limits.max_running_requests),
      checkpoints_(limits.checkpoints),
      sources_(live_entries_, kZeroState),
      first_kept_(live_entries_) {}

void StateUpdateBuilder::check_initial(int checkpoint) const {
  require(kZeroState <= checkpoint && checkpoint < checkpoints_, kBadCheckpoint);
}

void StateUpdateBuilder::check(const Checkpoints& checkpoints) const {
  for (const auto& [position, checkpoint] : checkpoints) {
    require(0 <= checkpoint && checkpoint < checkpoints_, kBadCheckpoint);
    require(
        std::ranges::count(checkpoints, position, &Checkpoints::value_type::first) < kMostTargets,
        "a position has too many checkpoints");
  }
}

void StateUpdateBuilder::admit(int req_index, int checkpoint) {
  sources_[req_index] = checkpoint >= 0            ? live_entries_ + checkpoint
                        : checkpoint == kSameState ? req_index
                                                   : kZeroState;
}

StateUpdate StateUpdateBuilder::update(int row, int source, int position,
                                       const Checkpoints& checkpoints) const {
  StateUpdate result{row, source};
  int32_t* target = result.targets;
  for (const auto& [after, checkpoint] : checkpoints)
    if (after == position + 1) *target++ = live_entries_ + checkpoint;
  return result;
}

void StateUpdateBuilder::add_run(int req_index, int first_row, int position, int plain,
                                 const std::vector<int32_t>& parents,
                                 const Checkpoints& checkpoints) {
  std::vector<StateUpdate>& updates = arrays_.updates;
  const int source = std::exchange(sources_[req_index], req_index);
  for (int i = 0; i < plain; ++i)
    updates.push_back(update(first_row + i, i ? kSameState : source, position + i, checkpoints));
  store_live(updates.back(), req_index);

  first_kept_[req_index] = static_cast<int32_t>(arrays_.kept_rows.size());
  const int first_node = first_row + plain;
  for (int node = 0; node < std::ssize(parents); ++node) {
    arrays_.kept_rows.push_back(first_node + node);
    const auto at = std::ssize(updates);
    updates.push_back({first_node + node, kSameState});
    if (parents[node] == node - 1) continue;
    // No node's state is stored, so a new branch starts from the root and runs its ancestors again.
    for (int above = parents[node]; above >= 0; above = parents[above])
      updates.push_back({first_node + above, kSameState});
    std::reverse(updates.begin() + at, updates.end());
    updates[at].source = req_index;
  }
  arrays_.starts.push_back(static_cast<int32_t>(updates.size()));
}

void StateUpdateBuilder::accept(int req_index, int node, int position,
                                const Checkpoints& checkpoints) {
  std::vector<StateUpdate>& path = accepted_[req_index];
  const int source = path.empty() ? req_index : kSameState;
  path.push_back(update(first_kept_[req_index] + node, source, position, checkpoints));
}

StateArrays StateUpdateBuilder::take_replay() {
  StateArrays replay;
  for (const auto& [req_index, path] : std::exchange(accepted_, {})) {
    replay.updates.insert(replay.updates.end(), path.begin(), path.end());
    store_live(replay.updates.back(), req_index);
    replay.starts.push_back(static_cast<int32_t>(replay.updates.size()));
  }
  return replay;
}

}  // namespace ferrule
