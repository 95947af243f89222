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

// As ferrule.protocol.step.Run.
struct Run {
  int seat, rows;
  std::vector<int32_t> pages;
  bool sample;
  int score_from, scored;
  std::vector<std::pair<int32_t, int32_t>> tree;
  std::vector<int32_t> tokens;
};

// A run of the last step, and the node of its tree that holds the seat's newest token.
struct Acceptance {
  size_t run;
  int node;
  const uint32_t* mask;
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

  // In place of `draws`: fills a Draw of the `top` best columns for each logit row.
  std::vector<Draw>& guesses(Rows logits, int top);

  // Makes each node part of its sequence, and fills a Draw for the token after it. Throws, and
  // changes nothing, unless each is the next on its path.
  std::vector<Draw>& follow(Rows logits, const std::vector<Acceptance>& nodes,
                            std::vector<Move>& moves);
  // Appends each of those tokens to its sequence.
  std::vector<Result> settle(const std::vector<Acceptance>& nodes);

  size_t run_count() const { return runs_.size(); }

 private:
  struct Seat : Admission {
    int computed = 0;
    std::vector<int32_t> pages;
    int root = -1;                         // the position that its tree hangs from
    std::vector<int32_t> parents, depths;  // of each node
    int accepted = -1;                     // the last node that was followed
  };
  Draw draw_at(const Seat& seat, Rows logits, int pick);
  Draw sampling_draw(const Seat& seat, Rows logits, int pick, const uint32_t* mask);
  void check(const std::vector<Run>& runs) const;
  bool are_tokens(const std::vector<int32_t>& ids) const;

  const Limits limits_;
  const int vocab_;
  std::vector<Seat> seats_;
  std::vector<Run> runs_;  // the last step's
  bool open_ = false;      // they are laid out, and not yet settled
  int picked_ = 0;
  std::vector<int> node_picks_;  // the logit row of each run's first node
  std::vector<Sequence> sequences_;
  std::vector<int32_t> tokens_, positions_, owners_, picks_;
  std::vector<uint8_t> faults_;
  std::vector<Draw> draws_;
  std::vector<Score> scores_;
};

}  // namespace ferrule
