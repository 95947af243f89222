#include "batch_builder.h"

#include <algorithm>

#include "require.h"

namespace ferrule {
namespace {

constexpr const char* kNotSampled = "the last step has not been sampled";
constexpr const char* kBadIndex = "the request index is outside the plan";
constexpr const char* kBadToken = "a token id is outside the vocabulary";
constexpr const char* kTooLong = "the sequence is longer than the context";
constexpr const char* kCannotSample = "a sequence cannot sample here";

const Limits& checked(const Limits& limits) {
  for (int size : {limits.max_running_requests, limits.max_batch_tokens, limits.logit_rows})
    require(0 < size && size <= 1 << 20, "a limit is out of range");
  for (int size : {limits.context, limits.pages})
    require(0 < size && size <= 1 << 26, "a limit is out of range");
  for (int size :
       {limits.gathered_rows, limits.earlier_nodes, limits.checkpoints, limits.kept_rows})
    require(0 <= size && size <= 1 << 24, "a limit is out of range");
  return limits;
}

int count(const auto& list) { return static_cast<int>(list.size()); }

// Negative for an entry with no page.
int32_t slot(const Ints32& table, int index) {
  return kPage * table[index / kPage] + index % kPage;
}

int last_visible(const NewSequence& sequence, int64_t position) {
  const auto& spans = sequence.spans;
  const auto span = std::ranges::upper_bound(spans, position, {}, [](auto s) { return s.second; });
  return span != spans.end() && span->first <= position ? span->second - 1 : position;
}

int32_t rope_position(const NewSequence& sequence, int position, int axis) {
  const int listed = count(sequence.rope_positions) / kRopeAxes;
  if (!listed) return position;
  const int entry = std::min(position, listed - 1);
  return sequence.rope_positions[entry * kRopeAxes + axis] + position - entry;
}

}  // namespace

BatchBuilder::BatchBuilder(const Limits& limits, std::vector<int> windows, int vocab)
    : limits_(checked(limits)),
      windows_(std::move(windows)),
      vocab_(vocab),
      states_(limits.max_running_requests),
      state_updates_(limits) {
  require(!windows_.empty() && std::ranges::min(windows_) >= 0, "each cache group needs a window");
  require(0 <= limits.image_token && limits.image_token < vocab, kBadToken);
}

void BatchBuilder::check_tokens(const Ints32& ids) const {
  for (int32_t id : ids) require(0 <= id && id < vocab_, kBadToken);
}

void BatchBuilder::check_admission(const NewSequence& sequence) const {
  const auto length = std::ssize(sequence.tokens);
  require(0 <= sequence.req_index && sequence.req_index < count(states_), kBadIndex);
  require(length <= limits_.context, kTooLong);
  require(0 < sequence.prompt_length && sequence.prompt_length <= length,
          "the prompt's length is wrong");
  require(0 <= sequence.cached && sequence.cached < length, "the last token cannot be cached");
  for (const auto* ids :
       {&sequence.tokens, &sequence.bias_ids, &sequence.stop_ids, &sequence.named})
    check_tokens(*ids);
  state_updates_.check_initial(sequence.checkpoint);
  int previous_end = 0;
  for (const auto& [start, end] : sequence.spans) {
    require(
        std::exchange(previous_end, end) <= start && start < end && end <= sequence.prompt_length,
        "spans must lie in the prompt, one after the other");
  }
  require(sequence.rope_positions.size() % kRopeAxes == 0, "each position has three axes");
  for (int32_t position : sequence.rope_positions)
    require(0 <= position && position <= limits_.context, kTooLong);
  require(sequence.biases.size() == sequence.bias_ids.size(), "each bias needs an id");
  const int top = sequence.top.value_or(0);
  require(0 <= top && top <= kMostTop && sequence.named.size() <= kMostTop,
          "too many logprobs are asked for");
}

void BatchBuilder::check_rows(const ScheduledSequence& seq, const SequenceState& state,
                              int64_t known) const {
  const int64_t end = int64_t{state.computed} + seq.rows;
  const bool adds_to_tree = seq.rows == 0 && !seq.tree.empty();
  require((seq.rows > 0 || adds_to_tree) && end <= known, "a sequence passes the known tokens");
  require(!adds_to_tree || (end > 0 && state.root == end - 1), "a sequence has no tree to add to");
  require(!adds_to_tree || !limits_.checkpoints, "a tree over recurrent state cannot be added to");
  state_updates_.check(seq.checkpoints);
  require(known <= limits_.context, kTooLong);
  check_tokens(seq.tokens);
  require(seq.image_slots.empty() || count(seq.image_slots) == seq.rows,
          "each row needs an image slot");
  for (int32_t image_slot : seq.image_slots)
    require(image_slot < limits_.image_slots, "an image slot is outside the plan");
  require(!seq.sample || (seq.rows && end == known && known < limits_.context), kCannotSample);
  const int64_t score_end = int64_t{seq.score_from} + seq.scored;
  require(seq.scored == 0 || (seq.scored > 0 && seq.score_from >= 0 && score_end <= seq.rows &&
                              state.computed + score_end < known && state.top),
          "a sequence cannot score these rows");
  int64_t node = adds_to_tree ? count(state.parents) : 0;
  for (const auto& [token, parent] : seq.tree) {
    require(0 <= token && token < vocab_, kBadToken);
    require(-1 <= parent && parent < node++, "a node comes before its parent");
  }
}

// A row reads the keys of its whole span, so they must be stored in the same step.
void BatchBuilder::check_spans(const ScheduledSequence& seq, const NewSequence& sequence,
                               int64_t end) const {
  require(last_visible(sequence, end - 1) == end - 1, "a step cuts a bidirectional span");
  require(seq.tree.empty() || sequence.spans.empty() || sequence.spans.back().second <= end,
          "a tree cannot come before a bidirectional span");
  const auto& row = seq.pooled_row;
  require(!row || (0 <= *row && *row < seq.rows && !seq.sample && !seq.scored && seq.tree.empty()),
          "a sequence cannot pool this row");
}

// Windows only move on, so an entry that no row can see when it is added is never seen.
void BatchBuilder::check_pages(const ScheduledSequence& seq, const SequenceState& state,
                               int64_t end) const {
  const int groups = count(windows_);
  require(count(seq.pages) % groups == 0, "each cache group needs as many pages as the others");
  const int64_t before = state.page_tables.empty() ? 0 : count(state.page_tables[0]);
  for (int i = 0; i < count(seq.pages); ++i) {
    const int page = seq.pages[i], window = windows_[i % groups];
    const int oldest_seen = window ? state.computed + 1 - window : 0;
    require(kNullPage <= page && page < limits_.pages, "a page is outside the pool");
    require(page != kNullPage || (before + i / groups + 1) * kPage <= oldest_seen,
            "a page that a row sees is missing");
  }
  const int64_t entries = before + count(seq.pages) / groups;
  require(end <= entries * kPage, "a sequence passes its pages");
  require(entries <= ceil_div(limits_.context, kPage),
          "a sequence has more pages than the context");
}

void BatchBuilder::check(const std::vector<NewSequence>& admitted,
                         const std::vector<ScheduledSequence>& scheduled) const {
  std::vector<const NewSequence*> admissions(states_.size());
  for (const NewSequence& sequence : admitted) {
    check_admission(sequence);
    require(!std::exchange(admissions[sequence.req_index], &sequence),
            "a request index is taken twice");
  }
  std::vector<bool> seen(states_.size());
  int64_t rows = 0, logit_rows = 0, nodes = 0;
  for (const ScheduledSequence& seq : scheduled) {
    require(0 <= seq.req_index && seq.req_index < count(states_), kBadIndex);
    require(!seen[seq.req_index], "a sequence is scheduled twice");
    seen[seq.req_index] = true;
    const NewSequence* admission = admissions[seq.req_index];
    SequenceState fresh;  // as much of an admission as the checks read
    if (admission) fresh.computed = admission->cached, fresh.top = admission->top;
    const SequenceState& state = admission ? fresh : states_[seq.req_index];
    check_rows(seq, state, count(admission ? admission->tokens : state.tokens) + seq.tokens.size());
    check_spans(seq, admission ? *admission : state, int64_t{state.computed} + seq.rows);
    const int64_t tree_size = std::ssize(seq.tree) + (seq.rows ? 0 : count(state.parents));
    check_pages(seq, state, state.computed + seq.rows + tree_size);
    rows += seq.rows + std::ssize(seq.tree);
    logit_rows += seq.scored + seq.sample + seq.pooled_row.has_value() + std::ssize(seq.tree);
    nodes += tree_size;
  }
  require(rows > 0, "the step is empty");
  require(rows <= limits_.max_batch_tokens, "the step has more rows than the plan");
  require(logit_rows <= limits_.logit_rows, "the step has more logit rows than the plan");
  require(nodes <= limits_.max_batch_tokens + limits_.earlier_nodes,
          "the step's trees have more nodes than the plan");
  require(!limits_.checkpoints || nodes <= limits_.kept_rows,
          "the step's trees have more nodes than the plan");
}

void BatchBuilder::build(std::vector<NewSequence> admitted,
                         std::vector<ScheduledSequence> scheduled, int short_rows) {
  require(!open_, kNotSampled);
  require(!state_updates_.owes_replay(), "the accepted nodes have not been replayed");
  check(admitted, scheduled);
  for (NewSequence& sequence : admitted) {
    SequenceState& state = states_[sequence.req_index] = {};
    state.computed = sequence.cached;
    state_updates_.admit(sequence.req_index, sequence.checkpoint);
    state.page_tables.resize(windows_.size());
    static_cast<NewSequence&>(state) = std::move(sequence);
  }
  discard();
  scheduled_ = std::move(scheduled);
  open_ = true;

  int rows = 0;
  for (const ScheduledSequence& seq : scheduled_) rows += seq.all_rows();
  arrays_.slots.resize(windows_.size() * rows);
  arrays_.first_rows.resize(scheduled_.size());
  for (const bool is_short : {true, false}) {
    for (int index = 0; index < count(scheduled_); ++index) {
      if ((scheduled_[index].all_rows() <= short_rows) != is_short) continue;
      arrays_.first_rows[index] = count(arrays_.tokens);
      add_pages(scheduled_[index]);
      add_rows(scheduled_[index]);
    }
  }
  for (int index = 0; index < count(scheduled_); ++index)
    add_logit_rows(scheduled_[index], arrays_.first_rows[index]);
}

void BatchBuilder::add_pages(const ScheduledSequence& seq) {
  std::vector<Ints32>& tables = states_[seq.req_index].page_tables;
  tables.resize(windows_.size());
  for (int i = 0; i < count(seq.pages); ++i) {
    const int group = i % count(tables);
    arrays_.new_pages.push_back({seq.req_index, group, count(tables[group]), seq.pages[i]});
    tables[group].push_back(seq.pages[i]);
  }
}

void BatchBuilder::add_rows(const ScheduledSequence& seq) {
  SequenceState& state = states_[seq.req_index];
  BatchArrays& out = arrays_;
  const size_t rows = out.slots.size() / windows_.size();
  // The row's KV goes to `index` of the page tables, and its parent's is at `parent`.
  const auto add_row = [&](int token, int position, int index, int parent) {
    for (int group = 0; group < count(windows_); ++group)
      out.slots[group * rows + out.tokens.size()] = slot(state.page_tables[group], index);
    out.tokens.push_back(token);
    out.positions.push_back(position);
    out.last_visible.push_back(last_visible(state, position));
    out.token_types.push_back(state.second_segment && position >= state.second_segment);
    for (int axis = 0; axis < kRopeAxes; ++axis)
      out.rope_positions.push_back(rope_position(state, position, axis));
    out.owners.push_back(count(out.spans) - 1);
    out.parent_slots.push_back(position ? slot(state.page_tables[0], parent) : -1);
  };
  state.tokens.insert(state.tokens.end(), seq.tokens.begin(), seq.tokens.end());
  if (seq.rows) state.parents.clear(), state.depths.clear(), state.accepted = -1;
  out.spans.push_back({seq.req_index, count(out.tokens), seq.all_rows(), seq.rows, state.computed,
                       count(state.parents), count(out.parents)});
  for (int at = state.computed; at < state.computed + seq.rows; ++at)
    add_row(state.tokens[at], at, at, at - 1);
  for (int i = 0; i < count(seq.image_slots); ++i) {
    const int row = out.spans.back().first + i;
    out.image_slots.resize(rows, -1);
    out.image_slots[row] = seq.image_slots[i];
    if (seq.image_slots[i] >= 0) out.tokens[row] = limits_.image_token;
  }
  state.computed += seq.rows;
  state.root = state.computed - 1;
  for (const auto& [token, parent] : seq.tree) {
    const int depth = parent < 0 ? 1 : state.depths[parent] + 1;
    add_row(token, state.root + depth, state.computed + count(state.parents),
            state.computed + parent);
    state.parents.push_back(parent);
    state.depths.push_back(depth);
  }
  out.parents.insert(out.parents.end(), state.parents.begin(), state.parents.end());
  if (limits_.checkpoints) {
    const BatchArrays::Span& span = out.spans.back();
    state_updates_.add_run(seq.req_index, span.first, span.start, seq.rows, state.parents,
                           seq.checkpoints);
  }
}

void BatchBuilder::add_logit_rows(const ScheduledSequence& seq, int first_row) {
  const Ints32& tokens = states_[seq.req_index].tokens;
  Ints32& indices = arrays_.logits_indices;
  const auto add_task = [&](int row, bool samples) {
    const int next = arrays_.positions[row] + 1;
    arrays_.tasks.push_back(
        {count(indices), seq.req_index, next, samples ? kSample : tokens[next]});
    indices.push_back(row);
  };
  for (int i = 0; i < seq.scored; ++i) add_task(first_row + seq.score_from + i, false);
  if (seq.sample) add_task(first_row + seq.rows - 1, true);
  if (seq.pooled_row) indices.push_back(first_row + *seq.pooled_row);
  node_logit_rows_.push_back(count(indices));
  for (int row = seq.rows; row < seq.all_rows(); ++row) indices.push_back(first_row + row);
}

void BatchBuilder::accept(const std::vector<Acceptance>& nodes) {
  require(!open_, kNotSampled);
  for (const auto& [index, node] : nodes) {
    require(0 <= index && index < count(scheduled_) && scheduled_[index].sample && 0 <= node &&
                node < count(scheduled_[index].tree),
            "the last step has no such node");
    const SequenceState& state = states_[scheduled_[index].req_index];
    const auto [token, parent] = scheduled_[index].tree[node];
    const int32_t newest = state.tokens.back();
    require(parent == state.accepted && (newest < 0 || newest == token),
            "a node is not the next on its path");
    require(count(state.tokens) < limits_.context, kCannotSample);
  }
  arrays_.tasks.clear();
  arrays_.moves.clear();
  for (const auto& [index, node] : nodes) {
    SequenceState& state = states_[scheduled_[index].req_index];
    const int from = state.root + 1 + node, to = state.computed++;
    for (int group = 0; from != to && group < count(windows_); ++group) {
      const Ints32& table = state.page_tables[group];
      arrays_.moves.push_back({group, slot(table, from), slot(table, to)});
    }
    state.accepted = node;
    if (limits_.checkpoints)
      state_updates_.accept(scheduled_[index].req_index, node, to, scheduled_[index].checkpoints);
    arrays_.tasks.push_back({node_logit_rows_[index] + node, scheduled_[index].req_index,
                             count(state.tokens), kSample});
  }
  open_ = true;
}

void BatchBuilder::commit(std::span<const SampleTask> sampled) {
  for (int i = 0; open_ && i < count(arrays_.tasks); ++i) {
    const BatchArrays::Task& task = arrays_.tasks[i];
    if (task.target != kSample) continue;
    // The next step may be on its way already, so even a faulty sequence needs a token.
    states_[task.req_index].tokens.push_back(sampled.empty() ? -1 - task.req_index
                                                             : sampled[i].token);
  }
  open_ = false;
}

void BatchBuilder::discard() {
  scheduled_.clear();
  node_logit_rows_.clear();
  arrays_ = {};
  state_updates_.clear();
  open_ = false;
}

}  // namespace ferrule
