#include "batch_builder.h"

#include <algorithm>

#include "require.h"

namespace ferrule {
namespace {

List<int32_t> list(const std::vector<int32_t>& ids, int from = 0) {
  return {ids.data() + from, static_cast<int>(ids.size()) - from};
}

}  // namespace

Seats::Seats(const Limits& limits, int vocab)
    : limits_(limits),
      vocab_(vocab),
      seats_(limits.seats),
      tokens_(limits.step_rows),
      positions_(limits.step_rows),
      owners_(limits.step_rows),
      picks_(limits.logit_rows),
      faults_(limits.step_rows),
      scores_(limits.logit_rows) {}

bool Seats::are_tokens(const std::vector<int32_t>& ids) const {
  return std::all_of(ids.begin(), ids.end(), [&](int32_t id) { return 0 <= id && id < vocab_; });
}

void Seats::admit(int seat, Admission a) {
  const auto length = std::ssize(a.tokens);
  require(!open_, "the last step has not been sampled");
  require(0 <= seat && seat < limits_.seats, "the seat is outside the plan");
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
  seats_[seat] = {std::move(a), cached, {}, -1, {}, {}, -1};
  runs_.clear();
}

void Seats::check(const std::vector<Run>& runs) const {
  std::vector<bool> taken(seats_.size());
  int64_t rows = 0, logit_rows = 0;
  for (const Run& run : runs) {
    require(0 <= run.seat && run.seat < limits_.seats, "the seat is outside the plan");
    require(!taken[run.seat], "a seat has two runs");
    taken[run.seat] = true;
    const Seat& seat = seats_[run.seat];
    const int64_t known = std::ssize(seat.tokens) + std::ssize(run.tokens);
    const int64_t nodes = std::ssize(run.tree), end = int64_t{seat.computed} + run.rows;
    const int64_t earlier = run.rows ? 0 : std::ssize(seat.parents);
    const bool extends = !run.rows && !run.sample && nodes && 0 < end && seat.root == end - 1;
    require((0 < run.rows || extends) && end <= known, "a run passes the known tokens");
    require(known <= limits_.context, "the sequence is longer than the context");
    require(are_tokens(run.tokens), "a token id is outside the vocabulary");
    require(!run.sample || (end == known && known < limits_.context), "a run cannot sample here");
    const int64_t score_end = int64_t{run.score_from} + run.scored;
    require(run.scored == 0 || (run.scored > 0 && run.score_from >= 0 && score_end <= run.rows &&
                                seat.computed + score_end < known && seat.top),
            "a run cannot score these rows");
    for (int32_t page : run.pages)
      require(0 <= page && page < limits_.pages, "a page is outside the pool");
    require(end + earlier + nodes <= kPage * (std::ssize(seat.pages) + std::ssize(run.pages)),
            "a run passes its pages");
    for (int64_t node = 0; node < nodes; ++node) {
      const auto [token, parent] = run.tree[node];
      require(0 <= token && token < vocab_, "a token id is outside the vocabulary");
      require(-1 <= parent && parent < earlier + node, "a node comes before its parent");
    }
    rows += run.rows + nodes;
    logit_rows += run.scored + run.sample + nodes;
  }
  require(rows <= limits_.step_rows, "the step has more rows than the plan");
  require(logit_rows <= limits_.logit_rows, "the step has more logit rows than the plan");
}

Batch Seats::lay_out(std::vector<Run> runs) {
  require(!open_, "the last step has not been sampled");
  check(runs);
  runs_ = std::move(runs);
  open_ = !runs_.empty();
  sequences_.clear();
  node_picks_.clear();
  int row = 0, picked = 0;
  const auto add_row = [&](int token, int position) {
    tokens_[row] = token;
    positions_[row] = position;
    owners_[row] = static_cast<int>(sequences_.size());
    faults_[row] = 0;
    return row++;
  };
  for (const Run& run : runs_) {
    Seat& seat = seats_[run.seat];
    seat.pages.insert(seat.pages.end(), run.pages.begin(), run.pages.end());
    seat.tokens.insert(seat.tokens.end(), run.tokens.begin(), run.tokens.end());
    if (run.rows) seat.parents.clear(), seat.depths.clear(), seat.accepted = -1;
    const int first = row, start = seat.computed + static_cast<int>(seat.parents.size());
    for (int at = start; at < start + run.rows; ++at) add_row(seat.tokens[at], at);
    seat.computed += run.rows;
    seat.root = seat.computed - 1;
    for (int i = 0; i < run.scored; ++i) picks_[picked++] = first + run.score_from + i;
    if (run.sample) picks_[picked++] = row - 1;
    node_picks_.push_back(picked);
    for (const auto& [token, parent] : run.tree) {
      seat.parents.push_back(parent);
      seat.depths.push_back(parent < 0 ? 1 : seat.depths[parent] + 1);
      picks_[picked++] = add_row(token, seat.root + seat.depths.back());
    }
    int chain = run.rows;
    while (first + chain < row && positions_[first + chain] == start + chain) ++chain;
    sequences_.push_back(
        {seat.pages.data(), start, first, row - first, chain, seat.root, seat.parents.data()});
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
          picks_.data()};
}

Draw Seats::draw_at(const Seat& seat, Rows logits, int pick) {
  Draw draw{};
  draw.logits = logits[pick];
  draw.position = positions_[picks_[pick]] + 1;
  draw.named = list(seat.named);
  draw.top = std::min(seat.top.value_or(0), vocab_);
  draw.score = seat.top ? &scores_[pick] : nullptr;
  return draw;
}

Draw Seats::sampling_draw(const Seat& seat, Rows logits, int pick, const uint32_t* mask) {
  Draw draw = draw_at(seat, logits, pick);
  draw.sampling = &seat.sampling;
  draw.output = list(seat.tokens, seat.prompt_length);
  draw.bias_ids = list(seat.bias_ids);
  draw.biases = seat.biases.data();
  if (draw.output.size < seat.min_new_tokens) draw.banned = list(seat.stop_ids);
  draw.mask = mask;
  return draw;
}

std::vector<Draw>& Seats::draws(Rows logits, const std::vector<const uint32_t*>& masks) {
  if (!open_) runs_.clear();
  draws_.clear();
  int picked = 0;
  for (size_t index = 0; index < runs_.size(); ++index) {
    const Run& run = runs_[index];
    const Seat& seat = seats_[run.seat];
    for (int i = 0; i < run.scored; ++i) {
      Draw& draw = draws_.emplace_back(draw_at(seat, logits, picked++));
      draw.token = seat.tokens[draw.position];
    }
    if (run.sample) draws_.push_back(sampling_draw(seat, logits, picked++, masks[index]));
    picked += static_cast<int>(run.tree.size());
  }
  return draws_;
}

std::vector<Seats::Result> Seats::settle() {
  std::vector<Result> results;
  const Draw* draw = draws_.data();
  for (size_t index = 0; index < runs_.size(); ++index) {
    const Run& run = runs_[index];
    const Draw* end = draw + run.scored + run.sample;
    const uint8_t* faults = faults_.data() + sequences_[index].first_row;
    const bool fault = std::count(faults, faults + run.rows, 1) ||
                       std::any_of(draw, end, [](const Draw& d) { return d.fault; });
    results.push_back({fault, draw, run.scored, run.sample ? end - 1 : nullptr});
    // The next step may be on its way already, so even a faulty sequence needs a token.
    if (run.sample) seats_[run.seat].tokens.push_back(end[-1].token);
    draw = end;
  }
  open_ = false;
  return results;
}

std::vector<Draw>& Seats::guesses(Rows logits, int top) {
  require(0 < top && top <= kMostTop, "too many logprobs are asked for");
  draws_.assign(open_ ? picked_ : 0, {});
  for (size_t pick = 0; pick < draws_.size(); ++pick) {
    draws_[pick].logits = logits[pick];
    draws_[pick].top = std::min(top, logits.width);
    draws_[pick].score = &scores_[pick];
  }
  open_ = false;
  runs_.clear();
  return draws_;
}

std::vector<Draw>& Seats::follow(Rows logits, const std::vector<Acceptance>& nodes,
                                 std::vector<Move>& moves) {
  require(!open_, "the last step has not been sampled");
  for (const auto& [index, node, mask] : nodes) {
    require(index < runs_.size() && runs_[index].sample && 0 <= node &&
                node < std::ssize(runs_[index].tree),
            "the last step has no such node");
    const Seat& seat = seats_[runs_[index].seat];
    require(runs_[index].tree[node] == std::pair(seat.tokens.back(), seat.accepted),
            "a node is not the next on its path");
    require(std::ssize(seat.tokens) < limits_.context, "a run cannot sample here");
  }
  draws_.clear();
  for (const auto& [index, node, mask] : nodes) {
    Seat& seat = seats_[runs_[index].seat];
    const Sequence& sequence = sequences_[index];
    const Move move{sequence.slot(seat.root + 1 + node), sequence.slot(seat.computed++)};
    if (move.from != move.to) moves.push_back(move);
    seat.accepted = node;
    draws_.push_back(sampling_draw(seat, logits, node_picks_[index] + node, mask));
  }
  return draws_;
}

std::vector<Seats::Result> Seats::settle(const std::vector<Acceptance>& nodes) {
  std::vector<Result> results;
  const Draw* draw = draws_.data();
  for (const auto& [index, node, mask] : nodes) {
    const bool fault = draw->fault || faults_[picks_[node_picks_[index] + node]];
    seats_[runs_[index].seat].tokens.push_back(draw->token);
    results.push_back({fault, nullptr, 0, draw++});
  }
  return results;
}

}  // namespace ferrule
