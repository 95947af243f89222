// Turns runs, trees and accepted nodes into updates of recurrent state, for both executors.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "ops.h"

namespace ferrule {

// (position, checkpoint), as in ferrule.protocol.step.ScheduledSequence.
using Checkpoints = std::vector<std::pair<int32_t, int32_t>>;

// Run r, which is one sequence's, has the updates from starts[r] to starts[r + 1].
struct StateArrays {
  std::vector<int32_t> starts{0};
  std::vector<StateUpdate> updates;
  std::vector<int32_t> kept_rows;  // the nodes' rows, whose inputs a replay reads in this order

  StateRuns view() const {
    return {static_cast<int>(starts.size()) - 1, starts.data(), updates.data()};
  }
};

// A pool's entries are the live state of each req_index, and then the checkpoints. A tree never
// changes the live state: the nodes that are accepted are replayed on it before the next step.
class StateUpdateBuilder {
 public:
  explicit StateUpdateBuilder(const Limits& limits);

  void check_initial(int checkpoint) const;
  void check(const Checkpoints& checkpoints) const;

  void admit(int req_index, int checkpoint);
  // `plain` rows from `first_row` on, the first at `position`; then a row for each of `parents`.
  void add_run(int req_index, int first_row, int position, int plain,
               const std::vector<int32_t>& parents, const Checkpoints& checkpoints);
  void accept(int req_index, int node, int position, const Checkpoints& checkpoints);
  // The nodes accepted since the last call. Its rows are those of the kept inputs.
  StateArrays take_replay();
  void clear() { arrays_ = {}; }

  const StateArrays& arrays() const { return arrays_; }
  bool owes_replay() const { return !accepted_.empty(); }

 private:
  StateUpdate update(int row, int source, int position, const Checkpoints& checkpoints) const;

  const int live_entries_, checkpoints_;
  std::vector<int32_t> sources_;     // by req_index: what its next run starts from
  std::vector<int32_t> first_kept_;  // by req_index: where its tree's inputs are kept
  std::map<int, std::vector<StateUpdate>> accepted_;
  StateArrays arrays_;
};

}  // namespace ferrule
