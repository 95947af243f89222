#include "cpu_model.h"

#include <algorithm>
#include <chrono>

#include "numbers.h"
#include "require.h"

namespace ferrule {
namespace {

constexpr const char* kWidths = "an op's widths do not agree";

bool all_shaped(List<Matrix> weights, int rows, int columns) {
  return std::all_of(weights.data, weights.data + weights.size,
                     [&](const Matrix& w) { return w.rows == rows && w.columns == columns; });
}

}  // namespace

CpuModel::CpuModel(const Kernels& kernels, Pool& pool, const Limits& limits,
                   std::vector<int> windows, size_t page_bytes, Rows logits, int vocab,
                   int sampled_vocab, uint64_t* heartbeat)
    : kernels_(kernels),
      limits_(limits),
      logits_(logits),
      vocab_(vocab),
      sampled_vocab_(sampled_vocab),
      heartbeat_(heartbeat),
      batch_builder_(limits, std::move(windows), vocab),
      sampler_(batch_builder_, logits, limits.logit_rows),
      page_bytes_(page_bytes),
      // An odd multiple of 2 KiB, or one head's pages would all fall into the same few cache sets.
      page_stride_(round_up(page_bytes, 2048) | 2048),
      layers_(batch_builder_.windows().size()) {
  require(0 < sampled_vocab && sampled_vocab <= vocab, "the sampled vocabulary is out of range");
  require(page_bytes < (size_t{1} << 46) / limits.pages, "the cache is too large");
  // The last is the null page, which is never written.
  pool_ = Mapping(page_stride_ * (limits.pages + 1), Mapping::kHuge);
  context_.pool = &pool;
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

template <class Op>
void CpuModel::append_recurrence(const Kernel<Op>& kernel, const Op& op) {
  require(!drops_rows_, "a recurrence cannot follow an op that drops rows");
  reserve(kernel, op);
  append([this, run = kernel.run, op](const Context& context) {
    keep_inputs(op);
    run(op, context);
  });
  // A replay's outputs are never read: it runs between passes.
  Op on_kept = op;
  std::ranges::copy(op.kept, on_kept.in);
  replays_.push_back(
      [run = kernel.run, on_kept](const Context& context) { run(on_kept, context); });
}

void CpuModel::keep_inputs(const Recurrence& op) {
  const Ints32& rows = batch_builder_.state_arrays().kept_rows;
  for (int i = 0; i < kMostInputs && op.in[i].data; ++i) {
    for (size_t kept = 0; kept < rows.size(); ++kept)
      std::copy_n(op.in[i][rows[kept]], op.in[i].width, op.kept[i][kept]);
  }
}

void CpuModel::add(const ShortConv& op) {
  require(op.in[0].width == op.state.width && op.out.width == op.state.width, kWidths);
  append_recurrence(kernels_.short_conv, op);
}

void CpuModel::add(const LinearAttention& op) {
  const auto& [q, k, v, dt, beta, unused] = op.in;
  require(op.key_dim > 0 && k.width > 0 && k.width % op.key_dim == 0 && q.width == k.width &&
              dt.width > 0 && dt.width % (k.width / op.key_dim) == 0 &&
              beta.width == (op.skip ? 0 : dt.width) &&
              v.width == int64_t{dt.width} * op.value_dim && op.out.width == v.width &&
              op.state.planes == 1 && op.state.width == int64_t{v.width} * op.key_dim,
          kWidths);
  append_recurrence(kernels_.linear_attention, op);
}

void CpuModel::add(const Embed& op) {
  require(op.out.width == op.table->columns && op.first > -(1 << 24) && !op.table->gated, kWidths);
  require(!drops_rows_, "a lookup cannot follow an op that drops rows");
  append(kernels_.embed, op);
}

void CpuModel::add(const Angles& op) {
  require(op.ratio > 0, "a period is not positive");
  append(kernels_.angles, op);
}

void CpuModel::add(const Norm& op) {
  require(op.group > 0 && op.x.width % op.group == 0 && op.out.width == op.x.width &&
              (!op.add.data || op.add.width == op.x.width),
          kWidths);
  require(op.gain.size == op.group || op.gain.size == op.x.width, kWidths);
  append(kernels_.norm, op);
}

void CpuModel::add(const SumSquares& op) {
  require(0 <= op.at && op.at < op.out.width, kWidths);
  append(kernels_.sum_squares, op);
}

void CpuModel::add(const Multiply& op) {
  const int width = op.out.width, other = op.y.data ? op.y.width : op.x.width;
  require(width == std::max(op.x.width, other) && width % std::min(op.x.width, other) == 0,
          kWidths);
  append(kernels_.multiply, op);
}

void CpuModel::add(const Select& op) {
  require(op.out.width == op.x.width, kWidths);
  append(kernels_.select, op);
}

void CpuModel::add(const PoolRows& op) {
  require(op.out.width == op.x.width, kWidths);
  require(!drops_rows_, "pooling cannot follow an op that drops rows");
  append(kernels_.pool_rows, op);
}

void CpuModel::add(const Add& op) {
  require(op.out.width == op.x.width && (!op.add.data || op.add.width == op.x.width), kWidths);
  append(kernels_.add, op);
}

void CpuModel::add(const StoreHidden& op) {
  require(0 <= op.offset && op.offset <= op.states.width - op.x.width, kWidths);
  states_ = op.states;
  append(kernels_.store_hidden, op);
}

void CpuModel::add(const LoadHidden& op) {
  require(op.out.width <= op.states.width, kWidths);
  append(kernels_.load_hidden, op);
}

void CpuModel::add(const LoadImage& op) {
  require(0 <= op.offset && op.offset <= op.features.width - op.out.width, kWidths);
  require(!drops_rows_, "a picture's features cannot follow an op that drops rows");
  append(kernels_.load_image, op);
}

void CpuModel::add(const Clamp& op) {
  require(op.out.width == op.x.width, kWidths);
  append(kernels_.clamp, op);
}

void CpuModel::add(const Linear& op) {
  require(op.x.width == op.weight->columns && op.out.width == op.weight->rows, kWidths);
  if (!op.lora.rows) return append(kernels_.linear, op);
  reserve(kernels_.linear, op);
  append([run = kernels_.linear.run, op](const Context& context) {
    require(!op.lora.rows->tiles.size || op.lora.rows->slots.size == context.batch.count(op.over),
            "each row needs an adapter slot");
    run(op, context);
  });
}

void CpuModel::enable_adapters(int slots, int rank, int row_sets) {
  require(!adapters_, "adapters are enabled once");
  adapters_.emplace(slots, rank, row_sets);
}

AdapterTable& CpuModel::adapters() {
  require(adapters_.has_value(), "the model takes no adapters");
  return *adapters_;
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
  require(op.choices.width == 2 * rule.top_k && (!op.listed.data || op.listed.width == rule.top_k),
          kWidths);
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

// Checks a layer's cache, points it into the pool, and lists it for the moves of accepted nodes.
void CpuModel::add_cache(Cache& cache, int window) {
  require(!drops_rows_, "an op with a cache cannot follow one that drops rows");
  for (int size : {cache.heads, cache.key_dim, cache.latent ? 1 : cache.value_dim})
    require(0 < size && size <= 4096, "the cache's shape is out of range");
  require(cache.key_dim % 2 == 0, "keys have an even width");
  require(!cache.latent || (cache.value_dim % 2 == 0 && 0 <= cache.value_dim &&
                            cache.value_dim <= cache.key_dim),
          "a latent value is an even part of its key");
  const size_t stored = cache.slot_size();
  const size_t bytes = kPage * cache.heads * stored * (cache.fp8 ? sizeof(Fp8) : sizeof(Bf16));
  require(cache.offset % kPage == 0 && bytes <= page_bytes_ && cache.offset <= page_bytes_ - bytes,
          "the layer is outside the page");
  require(0 <= cache.group && cache.group < std::ssize(layers_), "there is no such cache group");
  const int kept = batch_builder_.windows()[cache.group];
  require(!kept || (0 < window && window <= kept), "the layer sees more than its group keeps");
  cache.pool = pool_.data();
  cache.page_stride = page_stride_;
  cache.null_page = limits_.pages;
  std::vector<Cache>& layers = layers_[cache.group];
  if (!std::ranges::count(layers, cache.offset, &Cache::offset)) layers.push_back(cache);
}

void CpuModel::add_entries(Entries& entries, int width) {
  Cache& cache = entries.cache;
  require(cache.heads == 1 && cache.latent && !cache.value_dim && entries.ratio > 0 &&
              int64_t{cache.key_dim} * entries.ratio == width && entries.newest.width == width &&
              width <= 4096,
          "an entry is one piece for each token of its group");
  cache.by_slot = true;
  add_cache(cache, 0);
}

void CpuModel::add(const Compress& op) {
  const int dim = op.state.width, series = op.in[0].width / dim;
  require((series == 1 || series == 2) && op.in[0].width == series * dim &&
              op.in[1].width == op.in[0].width && op.state.planes == 2 + 3 * series &&
              op.out.width == dim && op.ratio > 0,
          kWidths);
  append_recurrence(kernels_.compress, op);
}

void CpuModel::add(StoreEntry op) {
  require(op.angles.width <= op.x.width, kWidths);
  add_entries(op.entries, op.x.width);
  append(kernels_.store_entry, op);
}

void CpuModel::add(CompressedAttention op, std::vector<Rows> carried) {
  Cache& cache = op.cache;
  const int64_t dim = cache.key_dim;
  require(cache.heads == 1 && cache.latent && cache.value_dim == dim && op.window > 0,
          "compressed attention has a window of one head, whose keys are its values");
  require(0 < op.heads && op.heads <= 4096, "the number of heads is out of range");
  require(op.q.width == op.heads * dim && op.out.width == op.q.width && op.k.width == dim &&
              op.angles.width <= dim && op.back_angles.width == op.angles.width,
          kWidths);
  cache.by_slot = true;
  add_cache(cache, op.window);
  if (op.entries.ratio) {
    require(op.entries.cache.fp8 == cache.fp8, "a window and its entries are of one type");
    add_entries(op.entries, cache.key_dim);
  }
  append_attention(kernels_.compressed_attention, op, carried);
}

void CpuModel::add(const StreamWeights& op) {
  const int64_t n = op.streams;
  require(n > 0 && (op.out.width == n || op.out.width == n * (2 + n)) &&
              op.logits.width == op.out.width,
          kWidths);
  append(kernels_.stream_weights, op);
}

void CpuModel::add(const MixStreams& op) {
  require(op.streams > 0 && op.x.width % op.streams == 0, kWidths);
  const int width = op.x.width / op.streams, outputs = op.out.width / width;
  require(op.out.width == outputs * width && op.weights.width == int64_t{op.streams} * outputs &&
              (!op.add.data || (op.add.width == width && op.gates.width == outputs)),
          kWidths);
  append(kernels_.mix_streams, op);
}

void CpuModel::add(Indexer op) {
  Attention& scoring = op.scoring;
  const Cache& cache = scoring.cache;
  require(cache.heads == 1 && cache.latent && !cache.value_dim, "an indexer keeps one key a token");
  require(0 < scoring.heads && scoring.heads <= 4096, "the number of heads is out of range");
  require(scoring.q.width == int64_t{scoring.heads} * cache.key_dim &&
              scoring.k.width == cache.key_dim && scoring.angles.width <= cache.key_dim &&
              op.out.width % op.choices() == 0 &&
              (!op.weights.data || op.weights.width == scoring.heads),
          kWidths);
  require(op.block > 0 && kKeyBlock % op.block == 0 && (op.block == 1 || !scoring.skips_first) &&
              0 <= op.local_blocks && op.local_blocks <= op.out.width / op.choices(),
          "the indexer's blocks are out of range");
  require(op.choices() * op.scores_for(op.last(limits_.context - 1) + 1) <= op.most_scores &&
              op.most_scores < size_t{1} << 40,
          "the scores of one row do not fit");
  if (op.entries.ratio) {
    require(op.block == 1 && op.entries.cache.fp8 == cache.fp8, "entries are scored one by one");
    add_entries(op.entries, cache.key_dim);
  } else {
    add_cache(scoring.cache, 0);
  }
  append(kernels_.indexer, op);
}

void CpuModel::add(Attention op, std::vector<Rows> carried) {
  Cache& cache = op.cache;
  cache.by_slot = op.chosen.data;
  require(cache.heads > 0 && cache.value_dim > 0, "the cache's shape is out of range");
  require(0 < op.heads && op.heads <= 4096 && op.heads % cache.heads == 0 && op.window >= 0,
          "the heads do not divide among the cache's");
  require((!op.chunked || op.window > 0) && op.tuning_period > 0, "a period is not positive");
  require(!op.chunked || !op.bidirectional, "a chunked mask is causal");
  const int64_t heads = op.heads, stored_heads = op.k.data ? cache.heads : 0;
  require(op.q.width == heads * cache.key_dim && op.k.width == stored_heads * cache.key_dim &&
              op.v.width == (cache.latent ? 0 : stored_heads * cache.value_dim) &&
              op.out.width == heads * cache.value_dim && op.angles.width <= cache.key_dim,
          kWidths);
  if (op.chosen.data) {
    require(op.chosen.width % cache.heads == 0 && op.block > 0 &&
                int64_t{op.chosen.width} / cache.heads * op.block <= 1 << 24,
            "the chosen blocks are out of range");
    require(op.k.data && !op.window && !op.bidirectional && !op.sinks && op.tuning_scale == 0,
            "sparse attention has its own keys, and no mask, sinks or tuning");
  }
  add_cache(cache, op.window);
  append_attention(op.chosen.data ? kernels_.sparse_attention : kernels_.attention, op, carried);
}

template <class Op>
void CpuModel::append_attention(const Kernel<Op>& kernel, Op op, const std::vector<Rows>& carried) {
  if (carried.empty()) return append(kernel, op);
  drops_rows_ = op.logit_rows_only = true;
  reserve(kernel, op);
  append([this, run = kernel.run, op, carried](const Context& context) {
    run(op, context);
    keep_logit_rows(carried);
  });
}

void CpuModel::drop_rows(std::vector<Rows> carried) {
  require(!ops_.empty() && !drops_rows_, "rows are dropped once, after an op");
  drops_rows_ = true;
  ops_.back() = [this, last = ops_.back(), carried](const Context& context) {
    last(context);
    keep_logit_rows(carried);
  };
}

void CpuModel::keep_logit_rows(const std::vector<Rows>& carried) {
  Batch& batch = context_.batch;
  const int rows = batch.logit_rows;
  if (rows == batch.rows) return;
  // The indices rise, so each row has moved before another takes its place. Tasks divide columns.
  constexpr int kColumns = 64;
  const int32_t* from = batch.logits_indices;
  for (const Rows& x : carried) {
    context_.pool->run(rows ? ceil_div(x.width, kColumns) : 0, [&](int task, int) {
      const int first = task * kColumns, count = lesser(kColumns, x.width - first);
      for (int row = 0; row < rows; ++row)
        if (from[row] != row) std::copy_n(x[from[row]] + first, count, x[row] + first);
    });
  }
  if (adapters_) adapters_->keep_rows({from, static_cast<size_t>(rows)});
  kept_.faults.assign(rows, 0);
  kept_.indices.resize(rows);
  kept_.slots.resize(rows);
  for (int row = 0; row < rows; ++row)
    kept_.indices[row] = row, kept_.slots[row] = batch.slots[from[row]];
  batch.rows = rows;
  batch.logits_indices = kept_.indices.data();
  batch.slots = kept_.slots.data();
  batch.faults = kept_.faults.data();
}

void CpuModel::forward(std::vector<NewSequence> admitted,
                       std::vector<ScheduledSequence> scheduled) {
  replay();
  batch_builder_.build(std::move(admitted), std::move(scheduled));
  run(view_batch(), 0, ops_.size());
}

void CpuModel::forward_part(std::vector<NewSequence> admitted,
                            std::vector<ScheduledSequence> scheduled, size_t first, size_t end) {
  require(first <= end && end <= ops_.size() && !drops_rows_, "the pass has no such part");
  batch_builder_.build(std::move(admitted), std::move(scheduled));
  run(view_batch(), first, end);
  batch_builder_.discard();
}

void CpuModel::replay() {
  const StateArrays accepted = batch_builder_.take_replay();
  if (accepted.updates.empty()) return;
  Context context = context_;
  context.batch = {};
  context.batch.states = accepted.view();
  for (const auto& op : replays_) op(context);
}

void CpuModel::idle() {
  require(!batch_builder_.is_open(), "the last step has not been sampled");
  batch_builder_.discard();
  run({}, 0, ops_.size());
}

Batch CpuModel::view_batch() {
  const BatchArrays& arrays = batch_builder_.arrays();
  sequences_.clear();
  page_tables_.resize(arrays.spans.size() * layers_.size());
  faults_.assign(arrays.tokens.size(), 0);
  const int32_t** tables = page_tables_.data();
  for (const BatchArrays::Span& span : arrays.spans) {
    const SequenceState& state = batch_builder_.state(span.req_index);
    const int start = span.start + span.earlier;
    int chain = span.plain;
    while (chain < span.rows && arrays.positions[span.first + chain] == start + chain) ++chain;
    sequences_.push_back(
        {tables, start, span.first, span.rows, chain, state.root, state.parents.data()});
    for (const Ints32& table : state.page_tables) *tables++ = table.data();
  }
  return {.rows = static_cast<int>(arrays.tokens.size()),
          .tokens = arrays.tokens.data(),
          .positions = arrays.positions.data(),
          .owners = arrays.owners.data(),
          .slots = arrays.slots.data(),
          .parent_slots = arrays.parent_slots.data(),
          .faults = faults_.data(),
          .sequence_count = static_cast<int>(sequences_.size()),
          .sequences = sequences_.data(),
          .logit_rows = static_cast<int>(arrays.logits_indices.size()),
          .logits_indices = arrays.logits_indices.data(),
          .states = batch_builder_.state_arrays().view(),
          .last_visible = arrays.last_visible.data(),
          .token_types = arrays.token_types.data(),
          .rope_positions = arrays.rope_positions.data(),
          .image_slots = arrays.image_slots.empty() ? nullptr : arrays.image_slots.data()};
}

void CpuModel::run(const Batch& batch, size_t first, size_t end) {
  using Clock = std::chrono::steady_clock;
  context_.batch = batch;
  kept_.faults.clear();
  auto began = Clock::now();
  for (size_t i = first; i < end; ++i) {
    if (TaskLog* log = context_.pool->log) log->op = static_cast<int>(i);
    ops_[i](context_);
    __atomic_fetch_add(heartbeat_, 1, __ATOMIC_RELAXED);
    const auto ended = Clock::now();
    op_seconds_[i] += std::chrono::duration<double>(ended - began).count();
    began = ended;
  }
  for (size_t row = 0; row < kept_.faults.size(); ++row)
    batch.faults[batch.logits_indices[row]] |= kept_.faults[row];
}

std::vector<SequenceOutput> CpuModel::sample(const Masks& masks) {
  if (!batch_builder_.is_open()) batch_builder_.discard();
  require(logits_.width == vocab_ || batch_builder_.arrays().tasks.empty(),
          "a head that scores part of the vocabulary cannot sample");
  const std::span<SampleTask> tasks = sampler_.tasks(masks);
  run_sampler(tasks);
  batch_builder_.commit(tasks);
  return sampler_.step_outputs(faults_);
}

std::vector<SequenceOutput> CpuModel::accept(const std::vector<Acceptance>& nodes,
                                             const Masks& masks) {
  batch_builder_.accept(nodes);
  const std::span<SampleTask> tasks = sampler_.tasks(masks);
  run_sampler(tasks);
  batch_builder_.commit(tasks);
  for (const auto& [group, source, target] : batch_builder_.arrays().moves) {
    const size_t from = source, to = target;
    const List<Cache> layers{layers_[group].data(), static_cast<int>(layers_[group].size())};
    kernels_.move.run({layers, from, to}, context_);
    const auto [states, width] = states_;
    if (states && group == 0) std::copy_n(states + from * width, width, states + to * width);
  }
  return sampler_.node_outputs(faults_);
}

std::span<const SampleTask> CpuModel::top_logits(int top) {
  const std::span<SampleTask> tasks = sampler_.top_logits_tasks(top);
  batch_builder_.discard();
  run_sampler(tasks);
  return tasks;
}

void CpuModel::run_sampler(std::span<SampleTask> tasks) {
  const Sample op{tasks.data(), static_cast<int>(tasks.size()), logits_.width, sampled_vocab_};
  if (TaskLog* log = context_.pool->log) log->op = static_cast<int>(ops_.size());
  kernels_.sample.run(op, context_);
}

}  // namespace ferrule
