// The CPU's side of sampling: it turns the builder's tasks into the kernel's, and reads the
// results.
#pragma once

#include <span>
#include <vector>

#include "batch_builder.h"

namespace ferrule {

// For each sequence of a step: a bit for each token, or null.
using Masks = std::vector<const uint32_t*>;

struct SequenceOutput {
  bool fault;
  std::span<const SampleTask> scored;
  const SampleTask* sampled;  // or null
};

class Sampler {
 public:
  Sampler(const BatchBuilder& builder, Rows logits, int logit_rows)
      : builder_(builder), logits_(logits), scores_(logit_rows) {}

  std::span<SampleTask> tasks(const Masks& masks);
  // In place of those: a task for the `top` best columns of each logit row.
  std::span<SampleTask> top_logits_tasks(int top);

  // Once the tasks have run: for each sequence of the step, or for each accepted node.
  std::vector<SequenceOutput> step_outputs(const std::vector<uint8_t>& row_faults) const;
  std::vector<SequenceOutput> node_outputs(const std::vector<uint8_t>& row_faults) const;

 private:
  const BatchBuilder& builder_;
  const Rows logits_;
  std::vector<SampleTask> tasks_;
  std::vector<TokenLogprobs> scores_;  // by logit row
};

}  // namespace ferrule
