#include "seats.h"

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
      parents_(limits.step_rows),
      owners_(limits.step_rows),
      picks_(limits.logit_rows),
      faults_(limits.step_rows),
      scores_(limits.logit_rows) {}

bool Seats::are_tokens(const std::vector<int32_t>& ids) const {
  return std::all_of(ids.begin(), ids.end(), [&](int32_t id) { return 0 <= id && id < vocab_; });
}

void Seats::admit(int seat, Admission a) {
  const auto length = std::ssize(a.tokens);
  require(runs_.empty(), "the last step has not been sampled");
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
  seats_[seat] = {std::move(a), cached, {}};
}

void Seats::check(const std::vector<Run>& runs) const {
  std::vector<bool> taken(seats_.size());
  int64_t rows = 0, logit_rows = 0;
  for (const Run& run : runs) {
    require(0 <= run.seat && run.seat < limits_.seats, "the seat is outside the plan");
    require(!taken[run.seat], "a seat has two runs");
    taken[run.seat] = true;
    const Seat& seat = seats_[run.seat];
    const int64_t known = std::ssize(seat.tokens), nodes = std::ssize(run.tree);
    const int64_t end = int64_t{seat.computed} + run.rows;
    require(0 < run.rows && end <= known, "a run passes the known tokens");
    require(!run.sample || (end == known && known < limits_.context), "a run cannot sample here");
    const int64_t score_end = int64_t{run.score_from} + run.scored;
    require(run.scored == 0 || (run.scored > 0 && run.score_from >= 0 && score_end <= run.rows &&
                                seat.computed + score_end < known && seat.top),
            "a run cannot score these rows");
    for (int32_t page : run.pages)
      require(0 <= page && page < limits_.pages, "a page is outside the pool");
    require(end + nodes <= kPage * (std::ssize(seat.pages) + std::ssize(run.pages)),
            "a run passes its pages");
    for (int64_t node = 0; node < nodes; ++node) {
      const auto [token, parent] = run.tree[node];
      require(0 <= token && token < vocab_, "a token id is outside the vocabulary");
      require(-1 <= parent && parent < node, "a node comes before its parent");
    }
    rows += run.rows + nodes;
    logit_rows += run.scored + run.sample + nodes;
  }
  require(rows <= limits_.step_rows, "the step has more rows than the plan");
  require(logit_rows <= limits_.logit_rows, "the step has more logit rows than the plan");
}

Batch Seats::lay_out(std::vector<Run> runs) {
  require(runs_.empty(), "the last step has not been sampled");
  check(runs);
  runs_ = std::move(runs);
  sequences_.clear();
  int row = 0, picked = 0;
  const auto add_row = [&](int token, int position, int parent) {
    tokens_[row] = token;
    positions_[row] = position;
    parents_[row] = parent;
    owners_[row] = static_cast<int>(sequences_.size());
    faults_[row] = 0;
    return row++;
  };
  for (const Run& run : runs_) {
    Seat& seat = seats_[run.seat];
    seat.pages.insert(seat.pages.end(), run.pages.begin(), run.pages.end());
    const int first = row, start = seat.computed, root = first + run.rows - 1;
    for (int at = start; at < start + run.rows; ++at) add_row(seat.tokens[at], at, row - 1);
    for (int i = 0; i < run.scored; ++i) picks_[picked++] = first + run.score_from + i;
    if (run.sample) picks_[picked++] = root;
    for (const auto& [token, node] : run.tree) {
      const int parent = root + 1 + node;
      picks_[picked++] = add_row(token, positions_[parent] + 1, parent);
    }
    sequences_.push_back({seat.pages.data(), start, first, row - first, run.rows});
    seat.computed += run.rows;
  }
  return {row,
          tokens_.data(),
          positions_.data(),
          parents_.data(),
          owners_.data(),
          faults_.data(),
          static_cast<int>(sequences_.size()),
          sequences_.data(),
          picked,
          picks_.data()};
}

std::vector<Draw>& Seats::draws(Rows logits, const std::vector<const uint32_t*>& masks) {
  draws_.clear();
  int picked = 0;
  for (size_t index = 0; index < runs_.size(); ++index) {
    const Run& run = runs_[index];
    const Seat& seat = seats_[run.seat];
    for (int i = 0; i < run.scored + run.sample; ++i, ++picked) {
      Draw draw{};
      draw.logits = logits[picked];
      draw.position = positions_[picks_[picked]] + 1;
      draw.named = list(seat.named);
      draw.top = std::min(seat.top.value_or(0), vocab_);
      draw.score = seat.top ? &scores_[picked] : nullptr;
      if (i < run.scored) {
        draw.token = seat.tokens[draw.position];
      } else {
        draw.sampling = &seat.sampling;
        draw.output = list(seat.tokens, seat.prompt_length);
        draw.bias_ids = list(seat.bias_ids);
        draw.biases = seat.biases.data();
        if (draw.output.size < seat.min_new_tokens) draw.banned = list(seat.stop_ids);
        draw.mask = masks[index];
      }
      draws_.push_back(draw);
    }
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
  runs_.clear();
  return results;
}

}  // namespace ferrule
