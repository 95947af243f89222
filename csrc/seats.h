// The state of each running sequence, and the check that turns a step into rows.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "ops.h"

namespace ferrule {

// What a sequence brings when it takes a seat.
struct Admission {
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

// As ferrule.core.step.Run. A tree may hang from the last row: each node is a token and the index
// of its parent, or -1 for that row. Nodes get logits, and do not become part of the sequence.
struct Run {
  int seat, rows;
  std::vector<int32_t> pages;
  bool sample;
  int score_from, scored;
  std::vector<std::pair<int32_t, int32_t>> tree;
};

class Seats {
 public:
  Seats(const Limits& limits, int vocab);

  void admit(int seat, Admission admission);

  // Throws, and changes nothing, unless the runs fit the limits and the seats.
  Batch lay_out(std::vector<Run> runs);

  // Fills a Draw for each scored or sampled row of the batch. `masks` has an entry for each run.
  std::vector<Draw>& draws(Rows logits, const std::vector<const uint32_t*>& masks);

  struct Result {
    bool fault;
    const Draw* scored;
    int scored_count;
    const Draw* sampled;
  };
  // Appends each sampled token to its sequence.
  std::vector<Result> settle();

  size_t run_count() const { return runs_.size(); }

 private:
  struct Seat : Admission {
    int computed = 0;
    std::vector<int32_t> pages;
  };
  void check(const std::vector<Run>& runs) const;
  bool are_tokens(const std::vector<int32_t>& ids) const;

  const Limits limits_;
  const int vocab_;
  std::vector<Seat> seats_;
  std::vector<Run> runs_;  // laid out, and not yet settled
  std::vector<Sequence> sequences_;
  std::vector<int32_t> tokens_, positions_, parents_, owners_, picks_;
  std::vector<uint8_t> faults_;
  std::vector<Draw> draws_;
  std::vector<Score> scores_;
};

}  // namespace ferrule
