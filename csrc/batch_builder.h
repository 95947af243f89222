// The state of each running sequence. It checks a step and lays it out, for both executors.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ops.h"
#include "state_updates.h"

namespace ferrule {

using Ints32 = std::vector<int32_t>;

// What a sequence brings when it starts to run.
struct NewSequence {
  int req_index = 0;
  Ints32 tokens;  // the prompt, then any output
  int prompt_length = 0;
  int cached = 0;
  Sampling sampling{0, 1, 0, 0, 1, 0, 0, 0, false};
  Ints32 bias_ids;
  std::vector<float> biases;
  Ints32 stop_ids;
  int min_new_tokens = 0;
  std::optional<int> top;  // set if the sequence wants logprobs
  Ints32 named;
  int checkpoint = kZeroState;                     // or kSameState, for what its req_index holds
  std::vector<std::pair<int32_t, int32_t>> spans;  // as [start, end), rising; no step ends in one
  int second_segment = 0;  // tokens from here on have the type 1; 0 if there are none
  // [position][kRopeAxes], for the first positions. Later ones count on from the last entry.
  Ints32 rope_positions{};
};

// As ferrule.protocol.step.ScheduledSequence.
struct ScheduledSequence {
  int req_index, rows;
  Ints32 pages;  // [new entry of the page tables][cache group]
  bool sample;
  int score_from, scored;
  std::vector<std::pair<int32_t, int32_t>> tree;
  Ints32 tokens;
  Checkpoints checkpoints;
  std::optional<int> pooled_row;
  Ints32 image_slots{};  // one for each of its `rows`, or none

  int all_rows() const { return rows + static_cast<int>(tree.size()); }
};

struct SequenceState : NewSequence {
  int computed = 0;
  std::vector<Ints32> page_tables;  // by cache group
  int root = -1;                    // the position that its tree hangs from
  Ints32 parents, depths;           // of each node
  int accepted = -1;                // the node accepted last
};

// A sequence's index in the last step, and the node of its tree that holds its newest token.
using Acceptance = std::pair<int, int>;

constexpr int32_t kNullPage = -1;  // in a page table, behind its group's window
constexpr int32_t kSample = -1;

// A step as arrays of int32, which a device can take as they are.
struct BatchArrays {
  // As ferrule.backends.torch.batch.Span. A cache with one entry a sequence goes by its req_index.
  struct Span {
    int32_t req_index, first, rows, plain, start, earlier, tree;
  };
  // `target` is the token to score, or kSample.
  struct Task {
    int32_t logit_row, req_index, position, target;
  };
  struct NewPage {
    int32_t req_index, group, index, page;
  };
  struct SlotMove {
    int32_t group, from, to;
  };

  Ints32 tokens;  // -1 - req_index stands for a token that only the device knows
  Ints32 positions;
  Ints32 last_visible;  // the last position of the row's bidirectional span, or else its own
  Ints32 token_types;
  Ints32 rope_positions;    // [row][kRopeAxes]
  Ints32 image_slots;       // negative for a row of text; empty if all rows are
  Ints32 owners;            // each row's span
  Ints32 slots;             // [cache group][row]
  Ints32 parent_slots;      // in group 0, of the row's parent; negative if it has none
  Ints32 parents;           // of each node of each span's tree, also of earlier steps' nodes
  Ints32 logits_indices;    // the row behind each logit row
  Ints32 first_rows;        // of each sequence, in the step's order
  std::vector<Span> spans;  // in the order of the rows
  std::vector<NewPage> new_pages;
  // `accept` fills only these two.
  std::vector<Task> tasks;  // in the step's order: a sequence's scored rows, then its sample
  std::vector<SlotMove> moves;
};

// Calls go build, then commit or discard; after a commit, any number of accept and commit.
// With recurrent state, take_replay comes between an accept and the next build.
// One that throws changes nothing.
class BatchBuilder {
 public:
  // `windows` has, for each cache group, how many positions a row sees; 0 is all of them.
  BatchBuilder(const Limits& limits, std::vector<int> windows, int vocab);

  // The rows of sequences with at most `short_rows` come before the others'.
  void build(std::vector<NewSequence> admitted, std::vector<ScheduledSequence> scheduled,
             int short_rows = 0);
  // Makes each node part of its sequence, and lists a task for the token after it.
  void accept(const std::vector<Acceptance>& nodes);
  // Appends each sampling task's token to its sequence. With none given, the device keeps them.
  void commit(std::span<const SampleTask> sampled = {});
  // Ends the step with no token sampled.
  void discard();

  StateArrays take_replay() { return state_updates_.take_replay(); }

  bool is_open() const { return open_; }
  const BatchArrays& arrays() const { return arrays_; }
  const StateArrays& state_arrays() const { return state_updates_.arrays(); }
  const std::vector<ScheduledSequence>& scheduled() const { return scheduled_; }
  const std::vector<int>& windows() const { return windows_; }
  const SequenceState& state(int req_index) const { return states_.at(req_index); }

 private:
  void check(const std::vector<NewSequence>& admitted,
             const std::vector<ScheduledSequence>& scheduled) const;
  void check_admission(const NewSequence& sequence) const;
  void check_rows(const ScheduledSequence& seq, const SequenceState& state, int64_t known) const;
  void check_spans(const ScheduledSequence& seq, const NewSequence& sequence, int64_t end) const;
  void check_pages(const ScheduledSequence& seq, const SequenceState& state, int64_t end) const;
  void check_tokens(const Ints32& ids) const;
  void add_pages(const ScheduledSequence& seq);
  void add_rows(const ScheduledSequence& seq);
  void add_logit_rows(const ScheduledSequence& seq, int first_row);

  const Limits limits_;
  const std::vector<int> windows_;
  const int vocab_;
  std::vector<SequenceState> states_;
  std::vector<ScheduledSequence> scheduled_;  // the last step's
  Ints32 node_logit_rows_;                    // for each of those, its first node's
  bool open_ = false;                         // tasks are listed, and not yet committed
  BatchArrays arrays_;
  StateUpdateBuilder state_updates_;
};

}  // namespace ferrule
