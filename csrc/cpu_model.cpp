#include "cpu_model.h"

#include <algorithm>
#include <chrono>

#include "numbers.h"
#include "require.h"

namespace ferrule {
namespace {

constexpr const char* kWidths = "an op's widths do not agree";

const Limits& checked(const Limits& limits) {
  for (int size : {limits.max_running_requests, limits.max_batch_tokens, limits.logit_rows})
    require(0 < size && size <= 1 << 20, "a limit is out of range");
  for (int size : {limits.context, limits.pages})
    require(0 < size && size <= 1 << 26, "a limit is out of range");
  require(0 <= limits.gathered_rows && limits.gathered_rows <= 1 << 24, "a limit is out of range");
  return limits;
}

bool all_shaped(List<Matrix> weights, int rows, int columns) {
  return std::all_of(weights.data, weights.data + weights.size,
                     [&](const Matrix& w) { return w.rows == rows && w.columns == columns; });
}

}  // namespace

CpuModel::CpuModel(const Kernels& kernels, Pool& pool, const Limits& limits, Cache shape,
                   Rows logits, int vocab, int sampled_vocab, uint64_t* heartbeat)
    : kernels_(kernels),
      limits_(checked(limits)),
      logits_(logits),
      vocab_(vocab),
      sampled_vocab_(sampled_vocab),
      heartbeat_(heartbeat),
      batch_builder_(limits, vocab) {
  require(0 < sampled_vocab && sampled_vocab <= vocab, "the sampled vocabulary is out of range");
  for (int size : {shape.layers, shape.heads, shape.key_dim, shape.value_dim})
    require(0 < size && size <= 4096, "the cache's shape is out of range");
  require(shape.key_dim % 2 == 0, "keys have an even width");
  require(!shape.latent || (shape.value_dim % 2 == 0 && shape.value_dim <= shape.key_dim),
          "a latent value is an even part of its key");
  const size_t stored = shape.key_dim + (shape.latent ? 0 : shape.value_dim);
  const size_t width = kPage * stored * (shape.fp8 ? sizeof(Fp8) : sizeof(Bf16));
  // An odd multiple of 2 KiB, or one head's pages would all fall into the same few cache sets.
  shape.page_stride = round_up(width * shape.layers * shape.heads, 2048) | 2048;
  require(shape.page_stride < (size_t{1} << 46) / limits.pages, "the cache is too large");
  cache_ = Mapping(shape.page_stride * limits.pages, Mapping::kHuge);
  shape.data = cache_.data();
  context_.pool = &pool;
  context_.cache = shape;
  reserve(kernels.sample, Sample{nullptr, 0, logits.width, sampled_vocab});
}

template <class Op>
void CpuModel::reserve(const Kernel<Op>& kernel, const Op& op) {
  if (!kernel.needs) return;
  const Needs needs = kernel.needs(op, context_, limits_);
  if (needs.shared_bytes > shared_.size()) {
    shared_ = Mapping(needs.shared_bytes, Mapping::kHuge);
    context_.shared = shared_.data();
  }
  if (needs.own_bytes > context_.own_bytes) {
    own_ = Mapping(needs.own_bytes * context_.pool->threads(), Mapping::kSmall);
    context_.own = own_.data();
    context_.own_bytes = needs.own_bytes;
  }
}

template <class Op>
void CpuModel::append(const Kernel<Op>& kernel, const Op& op) {
  reserve(kernel, op);
  append([run = kernel.run, op](const Context& context) { run(op, context); });
}

void CpuModel::append(std::function<void(const Context&)> op) {
  ops_.push_back(std::move(op));
  op_seconds_.push_back(0);
}

void CpuModel::add(const Embed& op) {
  require(op.out.width == op.table->columns && op.first >= 0 && !op.table->gated, kWidths);
  append(kernels_.embed, op);
}

void CpuModel::add(const Angles& op) { append(kernels_.angles, op); }

void CpuModel::add(const Norm& op) {
  require(op.group > 0 && op.x.width % op.group == 0 && op.out.width == op.x.width &&
              (!op.add.data || op.add.width == op.x.width),
          kWidths);
  append(kernels_.norm, op);
}

void CpuModel::add(const Select& op) {
  require(op.out.width == op.x.width, kWidths);
  append(kernels_.select, op);
}

void CpuModel::add(const Add& op) {
  require(op.out.width == op.x.width && (!op.add.data || op.add.width == op.x.width), kWidths);
  append(kernels_.add, op);
}

void CpuModel::add(const StoreHidden& op) {
  require(op.x.width == op.states.width, kWidths);
  states_ = op.states;
  append(kernels_.store_hidden, op);
}

void CpuModel::add(const LoadHidden& op) {
  require(op.out.width == op.states.width, kWidths);
  append(kernels_.load_hidden, op);
}

void CpuModel::add(const Linear& op) {
  require(op.x.width == op.weight->columns && op.out.width == op.weight->rows, kWidths);
  append(kernels_.linear, op);
}

void CpuModel::add(const HeadLinear& op) {
  const int heads = op.weights.size;
  require(heads > 0 && op.x.width % heads == 0 && op.out.width % heads == 0 && op.kept >= 0 &&
              all_shaped(op.weights, op.out.width / heads - op.kept, op.x.width / heads - op.kept),
          kWidths);
  append(kernels_.head_linear, op);
}

void CpuModel::add(const Route& op) {
  const Routing& rule = op.routing;
  const int count = op.logits.width;
  require(0 < rule.kept_groups && rule.kept_groups <= rule.groups && count % rule.groups == 0 &&
              0 < rule.top_k && rule.top_k <= count / rule.groups * rule.kept_groups &&
              0 < rule.group_best && rule.group_best <= std::min(2, count / rule.groups),
          "the routing rule does not fit the experts");
  require(op.choices.width == 2 * rule.top_k, kWidths);
  append(kernels_.route, op);
}

void CpuModel::add(const Experts& op) {
  require(op.down.size > 0 && op.gate_up.size == op.down.size &&
              all_shaped(op.gate_up, op.inner.width, op.x.width) &&
              all_shaped(op.down, op.results.width, op.inner.width),
          kWidths);
  append(kernels_.experts, op);
}

void CpuModel::add(const Combine& op) {
  require(op.results.width == op.out.width && (!op.shared.data || op.shared.width == op.out.width),
          kWidths);
  append(kernels_.combine, op);
}

void CpuModel::add(const AllReduce& op) {
  append([op](const Context& context) {
    op.boxes->reduce(op.x, context.batch.rows, op.first, op.count, *context.pool);
  });
}

void CpuModel::add(const Call& op) {
  append([this, op](const Context& context) {
    const int gathered = op.function(context.batch.count(op.over));
    require(0 <= gathered && gathered <= limits_.gathered_rows, "more rows came than the plan has");
    context_.batch.gathered_rows = gathered;
  });
}

void CpuModel::add(const Attention& op) {
  const Cache& cache = context_.cache;
  require(0 <= op.layer && op.layer < cache.layers, "the layer is outside the cache");
  require(0 < op.heads && op.heads <= 4096 && op.heads % cache.heads == 0 && op.window >= 0,
          "the heads do not divide among the cache's");
  require(op.q.width == op.heads * cache.key_dim && op.k.width == cache.heads * cache.key_dim &&
              op.v.width == (cache.latent ? 0 : cache.heads * cache.value_dim) &&
              op.out.width == op.heads * cache.value_dim && op.angles.width <= cache.key_dim,
          kWidths);
  append(kernels_.attention, op);
}

void CpuModel::forward(std::vector<ScheduledSequence> scheduled) {
  using Clock = std::chrono::steady_clock;
  context_.batch = batch_builder_.lay_out(std::move(scheduled));
  auto began = Clock::now();
  for (size_t i = 0; i < ops_.size(); ++i) {
    ops_[i](context_);
    __atomic_fetch_add(heartbeat_, 1, __ATOMIC_RELAXED);
    const auto ended = Clock::now();
    op_seconds_[i] += std::chrono::duration<double>(ended - began).count();
    began = ended;
  }
}

std::vector<BatchBuilder::SequenceOutput> CpuModel::sample(
    const std::vector<const uint32_t*>& masks) {
  require(logits_.width == vocab_, "a head that scores part of the vocabulary cannot sample");
  run_sampler(batch_builder_.tasks(logits_, masks));
  return batch_builder_.settle();
}

std::vector<BatchBuilder::SequenceOutput> CpuModel::accept(const std::vector<Acceptance>& nodes) {
  std::vector<Move> moves;
  run_sampler(batch_builder_.accept(logits_, nodes, moves));
  for (const Move& move : moves) {
    kernels_.move.run(move, context_);
    const auto [states, width] = states_;
    if (states) std::copy_n(states + move.from * width, width, states + move.to * width);
  }
  return batch_builder_.settle(nodes);
}

const std::vector<SampleTask>& CpuModel::top_logits(int top) {
  std::vector<SampleTask>& tasks = batch_builder_.top_logits_tasks(logits_, top);
  run_sampler(tasks);
  return tasks;
}

void CpuModel::run_sampler(std::vector<SampleTask>& tasks) {
  const Sample op{tasks.data(), static_cast<int>(tasks.size()), logits_.width, sampled_vocab_};
  kernels_.sample.run(op, context_);
}

}  // namespace ferrule
