// A loaded program, with its cache, scratch memory and sequences.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "batch_builder.h"
#include "mailboxes.h"
#include "ops.h"
#include "system.h"

namespace ferrule {

// x = its sum over these ranks.
struct AllReduce {
  Rows x;
  Mailboxes* boxes;
  int first, count;
};

// Code outside, which is told how many rows there are of one kind, and says how many are gathered.
struct Call {
  std::function<int(int)> function;
  Over over;
};

// Each `add` checks that the op's widths agree; the caller vouches for the rows behind a Rows.
class CpuModel {
 public:
  CpuModel(const Kernels& kernels, Pool& pool, const Limits& limits, Cache shape, Rows logits,
           int vocab, int sampled_vocab, uint64_t* heartbeat);

  void add(const Embed& op);
  void add(const Angles& op);
  void add(const Norm& op);
  void add(const Select& op);
  void add(const Add& op);
  void add(const StoreHidden& op);
  void add(const LoadHidden& op);
  void add(const Linear& op);
  void add(const HeadLinear& op);
  void add(const Route& op);
  void add(const Experts& op);
  void add(const Combine& op);
  void add(const Attention& op);
  void add(const AllReduce& op);
  void add(const Call& op);

  void admit(int req_index, NewSequence admission) {
    batch_builder_.admit(req_index, std::move(admission));
  }
  void forward(std::vector<ScheduledSequence> scheduled);
  std::vector<BatchBuilder::SequenceOutput> sample(const std::vector<const uint32_t*>& masks);
  std::vector<BatchBuilder::SequenceOutput> accept(const std::vector<Acceptance>& nodes);
  const std::vector<SampleTask>& top_logits(int top);

  void discard_scratch() const { shared_.discard(), own_.discard(); }

  const Limits& limits() const { return limits_; }
  const Cache& cache() const { return context_.cache; }
  int vocab() const { return vocab_; }
  size_t sequence_count() const { return batch_builder_.sequence_count(); }

  // The time that each op has taken so far, in program order.
  const std::vector<double>& op_seconds() const { return op_seconds_; }

 private:
  template <class Op>
  void reserve(const Kernel<Op>& kernel, const Op& op);
  template <class Op>
  void append(const Kernel<Op>& kernel, const Op& op);
  void append(std::function<void(const Context&)> op);
  void run_sampler(std::vector<SampleTask>& tasks);

  const Kernels& kernels_;
  const Limits limits_;
  const Rows logits_;
  const int vocab_, sampled_vocab_;
  uint64_t* const heartbeat_;
  BatchBuilder batch_builder_;
  Mapping cache_, shared_, own_;
  HiddenStates states_{};
  Context context_{};
  std::vector<std::function<void(const Context&)>> ops_;
  std::vector<double> op_seconds_;
};

}  // namespace ferrule
