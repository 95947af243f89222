// The state of each running sequence, and the check that turns a step into rows.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "ops.h"

namespace ferrule {

// What a sequence brings when it starts to run.
struct NewSequence {
  std::vector<int32_t> tokens;  // the prompt, then any output
  int prompt_length = 0;
  int cached = 0;
  Sampling sampling{0, 1, 0, 0, 1, 0, 0, 0};
  std::vector<int32_t> bias_ids;
  std::vector<float> biases;
  std::vector<int32_t> stop_ids;
  int min_new_tokens = 0;
  std::optional<int> top;  // set if the sequence wants logprobs
  std::vector<int32_t> named;
};

// As ferrule.protocol.step.ScheduledSequence.
struct ScheduledSequence {
  int req_index, rows;
  std::vector<int32_t> pages;
  bool sample;
  int score_from, scored;
  std::vector<std::pair<int32_t, int32_t>> tree;
  std::vector<int32_t> tokens;
};

// A run of the last step, and the node of its tree that holds the sequence's newest token.
struct Acceptance {
  size_t seq;
  int node;
  const uint32_t* mask;
};

class BatchBuilder {
 public:
  BatchBuilder(const Limits& limits, int vocab);

  void admit(int req_index, NewSequence admission);

  // Throws, and changes nothing, unless the runs fit the limits and the sequences.
  Batch lay_out(std::vector<ScheduledSequence> scheduled);

  // Fills a SampleTask for each scored or sampled row of the batch. `masks` has an entry for each
  // run.
  std::vector<SampleTask>& tasks(Rows logits, const std::vector<const uint32_t*>& masks);

  struct SequenceOutput {
    bool fault;
    const SampleTask* scored;
    int scored_count;
    const SampleTask* sampled;
  };
  // Appends each sampled token to its sequence.
  std::vector<SequenceOutput> settle();

  // In place of `draws`: fills a SampleTask of the `top` best columns for each logit row.
  std::vector<SampleTask>& top_logits_tasks(Rows logits, int top);

  // Makes each node part of its sequence, and fills a SampleTask for the token after it. Throws,
  // and changes nothing, unless each is the next on its path.
  std::vector<SampleTask>& accept(Rows logits, const std::vector<Acceptance>& nodes,
                                  std::vector<Move>& moves);
  // Appends each of those tokens to its sequence.
  std::vector<SequenceOutput> settle(const std::vector<Acceptance>& nodes);

  size_t sequence_count() const { return scheduled_.size(); }

 private:
  struct SequenceState : NewSequence {
    int computed = 0;
    std::vector<int32_t> pages;
    int root = -1;                         // the position that its tree hangs from
    std::vector<int32_t> parents, depths;  // of each node
    int accepted = -1;                     // the last node that was followed
  };
  SampleTask task_at(const SequenceState& seq_state, Rows logits, int logit_row);
  SampleTask sampling_task(const SequenceState& seq_state, Rows logits, int logit_row,
                           const uint32_t* mask);
  void check(const std::vector<ScheduledSequence>& scheduled) const;
  bool are_tokens(const std::vector<int32_t>& ids) const;

  const Limits limits_;
  const int vocab_;
  std::vector<SequenceState> states_;
  std::vector<ScheduledSequence> scheduled_;  // the last step's
  bool open_ = false;                         // they are laid out, and not yet settled
  int picked_ = 0;
  std::vector<int> node_logits_indices_;  // the logit row of each run's first node
  std::vector<Sequence> sequences_;
  std::vector<int32_t> tokens_, positions_, owners_, logits_indices_;
  std::vector<uint8_t> faults_;
  std::vector<SampleTask> tasks_;
  std::vector<TokenLogprobs> scores_;
};

}  // namespace ferrule
