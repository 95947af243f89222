#include "sampler.h"

#include <algorithm>

#include "require.h"

namespace ferrule {
namespace {

List<int32_t> list(const Ints32& ids, int from = 0) {
  return {ids.data() + from, static_cast<int>(ids.size()) - from};
}

}  // namespace

std::span<SampleTask> Sampler::tasks(const Masks& masks) {
  const BatchArrays& arrays = builder_.arrays();
  tasks_.clear();
  for (const auto& [logit_row, req_index, position, target] : arrays.tasks) {
    const SequenceState& state = builder_.state(req_index);
    SampleTask& task = tasks_.emplace_back();
    task.logits = logits_[logit_row];
    task.position = position;
    task.named = list(state.named);
    task.top = std::min(state.top.value_or(0), logits_.width);
    task.score = state.top ? &scores_[logit_row] : nullptr;
    if (target != kSample) {
      task.token = target;
      continue;
    }
    task.sampling = &state.sampling;
    task.output = list(state.tokens, state.prompt_length);
    task.bias_ids = list(state.bias_ids);
    task.biases = state.biases.data();
    if (task.output.size < state.min_new_tokens) task.banned = list(state.stop_ids);
    task.mask = masks[arrays.owners[arrays.logits_indices[logit_row]]];  // Spans keep their order.
  }
  return tasks_;
}

std::span<SampleTask> Sampler::top_logits_tasks(int top) {
  require(0 < top && top <= kMostTop, "too many logprobs are asked for");
  tasks_.assign(builder_.is_open() ? builder_.arrays().logits_indices.size() : 0, {});
  for (size_t logit_row = 0; logit_row < tasks_.size(); ++logit_row) {
    tasks_[logit_row].logits = logits_[logit_row];
    tasks_[logit_row].top = std::min(top, logits_.width);
    tasks_[logit_row].score = &scores_[logit_row];
  }
  return tasks_;
}

std::vector<SequenceOutput> Sampler::step_outputs(const std::vector<uint8_t>& row_faults) const {
  std::vector<SequenceOutput> outputs;
  const SampleTask* task = tasks_.data();
  for (const ScheduledSequence& seq : builder_.scheduled()) {
    const SampleTask* end = task + seq.scored + seq.sample;
    const uint8_t* faults = row_faults.data() + builder_.arrays().first_rows[outputs.size()];
    const bool fault = std::count(faults, faults + seq.rows, 1) ||
                       std::any_of(task, end, [](const SampleTask& one) { return one.fault; });
    outputs.push_back({fault, {task, task + seq.scored}, seq.sample ? end - 1 : nullptr});
    task = end;
  }
  return outputs;
}

std::vector<SequenceOutput> Sampler::node_outputs(const std::vector<uint8_t>& row_faults) const {
  const BatchArrays& arrays = builder_.arrays();
  std::vector<SequenceOutput> outputs;
  for (const SampleTask& task : tasks_) {
    const int row = arrays.logits_indices[arrays.tasks[outputs.size()].logit_row];
    outputs.push_back({task.fault || row_faults[row], {}, &task});
  }
  return outputs;
}

}  // namespace ferrule
