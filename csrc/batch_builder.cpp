#include "batch_builder.h"

#include <algorithm>

#include "require.h"

namespace ferrule {
namespace {

List<int32_t> list(const std::vector<int32_t>& ids, int from = 0) {
  return {ids.data() + from, static_cast<int>(ids.size()) - from};
}

}  // namespace

BatchBuilder::BatchBuilder(const Limits& limits, int vocab)
    : limits_(limits),
      vocab_(vocab),
      states_(limits.max_running_requests),
      tokens_(limits.max_batch_tokens),
      positions_(limits.max_batch_tokens),
      owners_(limits.max_batch_tokens),
      logits_indices_(limits.logit_rows),
      faults_(limits.max_batch_tokens),
      scores_(limits.logit_rows) {}

bool BatchBuilder::are_tokens(const std::vector<int32_t>& ids) const {
  return std::all_of(ids.begin(), ids.end(), [&](int32_t id) { return 0 <= id && id < vocab_; });
}

void BatchBuilder::admit(int req_index, NewSequence a) {
  const auto length = std::ssize(a.tokens);
  require(!open_, "the last step has not been sampled");
  require(0 <= req_index && req_index < limits_.max_running_requests,
          "the request index is outside the plan");
  require(length <= limits_.context, "the sequence is longer than the context");
  require(0 < a.prompt_length && a.prompt_length <= length, "the prompt's length is wrong");
  require(0 <= a.cached && a.cached < length, "the last token cannot be cached");
  require(are_tokens(a.tokens) && are_tokens(a.bias_ids) && are_tokens(a.stop_ids) &&
              are_tokens(a.named),
          "a token id is outside the vocabulary");
  require(a.biases.size() == a.bias_ids.size(), "each bias needs an id");
  require(0 <= a.top.value_or(0) && a.top.value_or(0) <= kMostTop && a.named.size() <= kMostTop,
          "too many logprobs are asked for");
  const int cached = a.cached;
  states_[req_index] = {std::move(a), cached, {}, -1, {}, {}, -1};
  scheduled_.clear();
}

void BatchBuilder::check(const std::vector<ScheduledSequence>& scheduled) const {
  std::vector<bool> taken(states_.size());
  int64_t rows = 0, logit_rows = 0;
  for (const ScheduledSequence& seq : scheduled) {
    require(0 <= seq.req_index && seq.req_index < limits_.max_running_requests,
            "the request index is outside the plan");
    require(!taken[seq.req_index], "a sequence is scheduled twice");
    taken[seq.req_index] = true;
    const SequenceState& seq_state = states_[seq.req_index];
    const int64_t known = std::ssize(seq_state.tokens) + std::ssize(seq.tokens);
    const int64_t nodes = std::ssize(seq.tree), end = int64_t{seq_state.computed} + seq.rows;
    const int64_t earlier = seq.rows ? 0 : std::ssize(seq_state.parents);
    const bool extends = !seq.rows && !seq.sample && nodes && 0 < end && seq_state.root == end - 1;
    require((0 < seq.rows || extends) && end <= known, "a sequence passes the known tokens");
    require(known <= limits_.context, "the sequence is longer than the context");
    require(are_tokens(seq.tokens), "a token id is outside the vocabulary");
    require(!seq.sample || (end == known && known < limits_.context),
            "a sequence cannot sample here");
    const int64_t score_end = int64_t{seq.score_from} + seq.scored;
    require(seq.scored == 0 || (seq.scored > 0 && seq.score_from >= 0 && score_end <= seq.rows &&
                                seq_state.computed + score_end < known && seq_state.top),
            "a sequence cannot score these rows");
    for (int32_t page : seq.pages)
      require(0 <= page && page < limits_.pages, "a page is outside the pool");
    require(end + earlier + nodes <= kPage * (std::ssize(seq_state.pages) + std::ssize(seq.pages)),
            "a sequence passes its pages");
    for (int64_t node = 0; node < nodes; ++node) {
      const auto [token, parent] = seq.tree[node];
      require(0 <= token && token < vocab_, "a token id is outside the vocabulary");
      require(-1 <= parent && parent < earlier + node, "a node comes before its parent");
    }
    rows += seq.rows + nodes;
    logit_rows += seq.scored + seq.sample + nodes;
  }
  require(rows <= limits_.max_batch_tokens, "the step has more rows than the plan");
  require(logit_rows <= limits_.logit_rows, "the step has more logit rows than the plan");
}

Batch BatchBuilder::lay_out(std::vector<ScheduledSequence> scheduled) {
  require(!open_, "the last step has not been sampled");
  check(scheduled);
  scheduled_ = std::move(scheduled);
  open_ = !scheduled_.empty();
  sequences_.clear();
  node_logits_indices_.clear();
  int row = 0, picked = 0;
  const auto add_row = [&](int token, int position) {
    tokens_[row] = token;
    positions_[row] = position;
    owners_[row] = static_cast<int>(sequences_.size());
    faults_[row] = 0;
    return row++;
  };
  for (const ScheduledSequence& seq : scheduled_) {
    SequenceState& seq_state = states_[seq.req_index];
    seq_state.pages.insert(seq_state.pages.end(), seq.pages.begin(), seq.pages.end());
    seq_state.tokens.insert(seq_state.tokens.end(), seq.tokens.begin(), seq.tokens.end());
    if (seq.rows) seq_state.parents.clear(), seq_state.depths.clear(), seq_state.accepted = -1;
    const int first = row, start = seq_state.computed + static_cast<int>(seq_state.parents.size());
    for (int at = start; at < start + seq.rows; ++at) add_row(seq_state.tokens[at], at);
    seq_state.computed += seq.rows;
    seq_state.root = seq_state.computed - 1;
    for (int i = 0; i < seq.scored; ++i) logits_indices_[picked++] = first + seq.score_from + i;
    if (seq.sample) logits_indices_[picked++] = row - 1;
    node_logits_indices_.push_back(picked);
    for (const auto& [token, parent] : seq.tree) {
      seq_state.parents.push_back(parent);
      seq_state.depths.push_back(parent < 0 ? 1 : seq_state.depths[parent] + 1);
      logits_indices_[picked++] = add_row(token, seq_state.root + seq_state.depths.back());
    }
    int chain = seq.rows;
    while (first + chain < row && positions_[first + chain] == start + chain) ++chain;
    sequences_.push_back({seq_state.pages.data(), start, first, row - first, chain, seq_state.root,
                          seq_state.parents.data()});
  }
  picked_ = picked;
  return {row,
          tokens_.data(),
          positions_.data(),
          owners_.data(),
          faults_.data(),
          static_cast<int>(sequences_.size()),
          sequences_.data(),
          picked,
          logits_indices_.data()};
}

SampleTask BatchBuilder::task_at(const SequenceState& seq_state, Rows logits, int logit_row) {
  SampleTask task{};
  task.logits = logits[logit_row];
  task.position = positions_[logits_indices_[logit_row]] + 1;
  task.named = list(seq_state.named);
  task.top = std::min(seq_state.top.value_or(0), vocab_);
  task.score = seq_state.top ? &scores_[logit_row] : nullptr;
  return task;
}

SampleTask BatchBuilder::sampling_task(const SequenceState& seq_state, Rows logits, int logit_row,
                                       const uint32_t* mask) {
  SampleTask task = task_at(seq_state, logits, logit_row);
  task.sampling = &seq_state.sampling;
  task.output = list(seq_state.tokens, seq_state.prompt_length);
  task.bias_ids = list(seq_state.bias_ids);
  task.biases = seq_state.biases.data();
  if (task.output.size < seq_state.min_new_tokens) task.banned = list(seq_state.stop_ids);
  task.mask = mask;
  return task;
}

std::vector<SampleTask>& BatchBuilder::tasks(Rows logits,
                                             const std::vector<const uint32_t*>& masks) {
  if (!open_) scheduled_.clear();
  tasks_.clear();
  int picked = 0;
  for (size_t index = 0; index < scheduled_.size(); ++index) {
    const ScheduledSequence& seq = scheduled_[index];
    const SequenceState& seq_state = states_[seq.req_index];
    for (int i = 0; i < seq.scored; ++i) {
      SampleTask& task = tasks_.emplace_back(task_at(seq_state, logits, picked++));
      task.token = seq_state.tokens[task.position];
    }
    if (seq.sample) tasks_.push_back(sampling_task(seq_state, logits, picked++, masks[index]));
    picked += static_cast<int>(seq.tree.size());
  }
  return tasks_;
}

std::vector<BatchBuilder::SequenceOutput> BatchBuilder::settle() {
  std::vector<SequenceOutput> results;
  const SampleTask* task = tasks_.data();
  for (size_t index = 0; index < scheduled_.size(); ++index) {
    const ScheduledSequence& seq = scheduled_[index];
    const SampleTask* end = task + seq.scored + seq.sample;
    const uint8_t* faults = faults_.data() + sequences_[index].first_row;
    const bool fault = std::count(faults, faults + seq.rows, 1) ||
                       std::any_of(task, end, [](const SampleTask& d) { return d.fault; });
    results.push_back({fault, task, seq.scored, seq.sample ? end - 1 : nullptr});
    // The next step may be on its way already, so even a faulty sequence needs a token.
    if (seq.sample) states_[seq.req_index].tokens.push_back(end[-1].token);
    task = end;
  }
  open_ = false;
  return results;
}

std::vector<SampleTask>& BatchBuilder::top_logits_tasks(Rows logits, int top) {
  require(0 < top && top <= kMostTop, "too many logprobs are asked for");
  tasks_.assign(open_ ? picked_ : 0, {});
  for (size_t logit_row = 0; logit_row < tasks_.size(); ++logit_row) {
    tasks_[logit_row].logits = logits[logit_row];
    tasks_[logit_row].top = std::min(top, logits.width);
    tasks_[logit_row].score = &scores_[logit_row];
  }
  open_ = false;
  scheduled_.clear();
  return tasks_;
}

std::vector<SampleTask>& BatchBuilder::accept(Rows logits, const std::vector<Acceptance>& nodes,
                                              std::vector<Move>& moves) {
  require(!open_, "the last step has not been sampled");
  for (const auto& [index, node, mask] : nodes) {
    require(index < scheduled_.size() && scheduled_[index].sample && 0 <= node &&
                node < std::ssize(scheduled_[index].tree),
            "the last step has no such node");
    const SequenceState& seq_state = states_[scheduled_[index].req_index];
    require(scheduled_[index].tree[node] == std::pair(seq_state.tokens.back(), seq_state.accepted),
            "a node is not the next on its path");
    require(std::ssize(seq_state.tokens) < limits_.context, "a sequence cannot sample here");
  }
  tasks_.clear();
  for (const auto& [index, node, mask] : nodes) {
    SequenceState& seq_state = states_[scheduled_[index].req_index];
    const Sequence& sequence = sequences_[index];
    const Move move{sequence.slot(seq_state.root + 1 + node), sequence.slot(seq_state.computed++)};
    if (move.from != move.to) moves.push_back(move);
    seq_state.accepted = node;
    tasks_.push_back(sampling_task(seq_state, logits, node_logits_indices_[index] + node, mask));
  }
  return tasks_;
}

std::vector<BatchBuilder::SequenceOutput> BatchBuilder::settle(
    const std::vector<Acceptance>& nodes) {
  std::vector<SequenceOutput> results;
  const SampleTask* task = tasks_.data();
  for (const auto& [index, node, mask] : nodes) {
    const bool fault = task->fault || faults_[logits_indices_[node_logits_indices_[index] + node]];
    states_[scheduled_[index].req_index].tokens.push_back(task->token);
    results.push_back({fault, nullptr, 0, task++});
  }
  return results;
}

}  // namespace ferrule
