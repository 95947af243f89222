// The Python module. It turns arrays into checked pointers and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <mutex>

#include "cpu_model.h"
#include "isa.h"
#include "numbers.h"
#include "pack.h"
#include "rates.h"
#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ferrule {
namespace {

using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
template <class T>
using Values = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = Values<float>;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Mask = Values<int32_t>;
using HiddenPool = nb::ndarray<uint16_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using HalfPanels =
    nb::ndarray<const uint32_t, nb::shape<-1, -1, kHalfPanel>, nb::c_contig, nb::device::cpu>;
// The weight's number, the part's, A, B, and the first half of a panel that B covers.
using AdapterPart = std::tuple<int, int, HalfPanels, HalfPanels, int>;
using Counter = nb::ndarray<uint64_t, nb::shape<1>, nb::device::cpu>;

// The threads and the weights' memory. One call uses them at a time.
struct Device {
  Device(const std::vector<int>& cpus, const std::vector<int>& nodes) : pool(cpus, nodes) {}

  // A second Python thread gets an error: waiting here, with the GIL, could deadlock.
  std::unique_lock<std::mutex> claim() {
    std::unique_lock lock(busy, std::try_to_lock);
    require(lock.owns_lock(), "the device is in use by another thread");
    return lock;
  }

  Pool pool;
  Arena arena{pool};
  TaskLog log;
  std::mutex busy;
};

struct Weight {
  Matrix matrix;
  std::shared_ptr<Device> owner;
};

std::vector<Slab> slabs(const std::vector<Bytes>& parts) {
  std::vector<Slab> result;
  for (const Bytes& part : parts) {
    require(part.shape(0) < 1 << 24, "a matrix is too large");
    result.push_back({reinterpret_cast<const std::byte*>(part.data()),
                      static_cast<int>(part.shape(0)), part.shape(1)});
  }
  return result;
}

template <class T>
std::span<const T> span_of(const std::optional<Values<T>>& values) {
  return values ? std::span(values->data(), values->size()) : std::span<const T>{};
}

const Kernels& kernels_named(const std::string& name) {
  for (const KernelSet& set : usable_kernel_sets())
    if (set.name == name) return *set.kernels;
  throw std::invalid_argument("this CPU cannot run that kernel set");
}

Weight pack_weight(std::shared_ptr<Device> device, Format format, int columns,
                   const std::vector<Bytes>& values, const std::optional<Floats>& bias, bool gated,
                   int group, const std::vector<Bytes>& scales, const std::vector<Bytes>& zeros,
                   const std::optional<Floats>& factors,
                   const std::optional<Values<int32_t>>& order, const std::vector<int8_t>& table,
                   bool rotated, bool power_scales, const std::string& kernels) {
  const Source source{format, columns,       gated,        slabs(values),    span_of(bias),
                      group,  slabs(scales), slabs(zeros), span_of(factors), span_of(order),
                      table,  rotated,       power_scales};
  const auto lock = device->claim();
  nb::gil_scoped_release release;
  return {pack(kernels_named(kernels), source, device->arena, device->pool), device};
}

Weight pack_blocks(std::shared_ptr<Device> device, const std::vector<std::string>& types,
                   int first_column, int columns, const std::vector<Bytes>& blocks,
                   const std::optional<Floats>& bias, bool gated) {
  Source source{};
  source.format = Format::kPlanes, source.columns = columns, source.gated = gated;
  source.values = slabs(blocks), source.bias = span_of(bias);
  source.types = types, source.first_column = first_column;
  const auto lock = device->claim();
  nb::gil_scoped_release release;
  return {pack(kernels_named("portable"), source, device->arena, device->pool), device};
}

template <class T>
using Output = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

void quantize(Device& device, const std::string& kernels, Format format, const Bytes& values,
              int bits, const std::vector<float>& reaches, Output<uint8_t> codes,
              Output<float> scales, bool rotated, float bend, const std::array<int8_t, 16>& table) {
  require(format == Format::kBf16 || format == Format::kFp16 || format == Format::kFp32,
          "only floats can be quantized");
  const size_t count = scales.size() * kSpan;
  require((bits == 4 || bits == 8) && codes.size() == count * bits / 8 &&
              values.size() == count * (format == Format::kFp32 ? 4 : 2),
          "the sizes do not agree");
  const auto run = kernels_named(kernels).quantize;
  const auto lock = device.claim();
  nb::gil_scoped_release release;
  run({format,
       reinterpret_cast<const std::byte*>(values.data()),
       scales.size(),
       bits,
       {reaches.data(), static_cast<int>(reaches.size())},
       codes.data(),
       scales.data(),
       rotated,
       bend,
       table.data()},
      device.pool);
}

// Keeps alive what a CpuModel points into.
class Holdings {
 public:
  Rows rows(const Buffer& buffer, int64_t count) {
    const auto width = static_cast<int64_t>(buffer.shape(1));
    require(buffer.shape(0) >= static_cast<size_t>(count), "a buffer is shorter than the plan");
    require(0 < width && width < 1 << 24 && (width == 1 || buffer.stride(1) == 1) &&
                buffer.stride(0) >= 0,
            "a buffer's rows are not contiguous");
    hold(buffer);
    return {buffer.data(), static_cast<size_t>(buffer.stride(0)), static_cast<int>(width)};
  }
  const float* floats(const Floats& values) { return hold(values).data(); }
  const Matrix* matrix(const Weight& weight) { return &hold(weight).matrix; }
  List<Matrix> matrices(const std::vector<Weight>& weights) {
    std::vector<Matrix> list;
    for (const Weight& weight : hold(weights)) list.push_back(weight.matrix);
    return {hold(list).data(), static_cast<int>(list.size())};
  }

  template <class T>
  const T& hold(const T& thing) {
    auto copy = std::make_shared<T>(thing);
    held_.push_back(copy);
    return *copy;
  }

 private:
  std::vector<std::shared_ptr<void>> held_;
};

nb::object to_python(const SampleTask& task) {
  const TokenLogprobs& score = *task.score;
  nb::list top, named;
  for (int i = 0; i < task.top; ++i) top.append(nb::make_tuple(score.top_ids[i], score.top[i]));
  for (int i = 0; i < task.named.size; ++i) named.append(score.named[i]);
  return nb::make_tuple(score.logprob, top, named);
}

// For each: None after a fault, else its tokens, their scores, and the prompt's scores.
nb::list to_python(const std::vector<SequenceOutput>& results) {
  nb::list out;
  for (const auto& [fault, scored, sampled] : results) {
    if (fault) {
      out.append(nb::none());
      continue;
    }
    nb::list tokens, scores, prompt_scores;
    for (const SampleTask& task : scored) prompt_scores.append(to_python(task));
    if (sampled) tokens.append(sampled->token);
    if (sampled && sampled->score) scores.append(to_python(*sampled));
    out.append(nb::make_tuple(tokens, scores, prompt_scores));
  }
  return out;
}

// A dict keeps its order, and names no sequence twice.
using Nodes = nb::typed<nb::dict, int, int>;

std::vector<Acceptance> acceptances(const Nodes& nodes) {
  std::vector<Acceptance> list;
  for (const auto& [seq, node] : nodes) list.emplace_back(nb::cast<int>(seq), nb::cast<int>(node));
  return list;
}

using NamedArrays = std::map<std::string, nb::bytes>;

// A copy, since the next step reuses the memory.
template <class T>
nb::bytes bytes_of(const std::vector<T>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

NamedArrays named_arrays(const StateArrays& a) {
  return {{"starts", bytes_of(a.starts)},
          {"updates", bytes_of(a.updates)},
          {"kept_rows", bytes_of(a.kept_rows)}};
}

template <class Call>
decltype(auto) without_gil(const Call& call) {
  nb::gil_scoped_release release;
  return call();
}

struct PyMailboxes : Mailboxes {
  PyMailboxes(Output<uint8_t> shared, int ranks, int rank, size_t box_bytes)
      : Mailboxes(reinterpret_cast<std::byte*>(shared.data()), shared.size(), ranks, rank,
                  box_bytes),
        memory(shared) {}

  Output<uint8_t> memory;
};

struct PyCpuModel : Holdings {
  PyCpuModel(std::shared_ptr<Device> owner, const std::string& kernels, const Limits& limits,
             std::vector<int> windows, size_t page_bytes, const Buffer& logits, int sampled_vocab,
             const Counter& heartbeat, std::optional<int> vocab)
      : device(std::move(owner)),
        cpu_model(kernels_named(kernels), device->pool, limits, std::move(windows), page_bytes,
                  rows(logits, limits.logit_rows), vocab.value_or(logits.shape(1)), sampled_vocab,
                  hold(heartbeat).data()) {}

  Rows over(const Buffer& buffer, Over kind) {
    return rows(buffer, cpu_model.limits().count(kind));
  }
  Rows step(const Buffer& buffer) { return over(buffer, Over::kStep); }
  Rows step(const std::optional<Buffer>& buffer) { return buffer ? step(*buffer) : Rows{}; }
  Rows logit(const Buffer& buffer) { return over(buffer, Over::kLogit); }
  Rows assignments(const Buffer& buffer, const Buffer& choices, Over kind) {
    const size_t count = cpu_model.limits().count(kind) * (choices.shape(1) / 2);
    require(count < 1 << 26, "a step has too many rows for so many experts");
    return rows(buffer, count);
  }
  HiddenStates states(const HiddenPool& pool) {
    require(pool.shape(0) >= size_t{kPage} * cpu_model.limits().pages && pool.shape(1) < 1 << 24,
            "each slot needs a state");
    return {reinterpret_cast<Bf16*>(hold(pool).data()), static_cast<int>(pool.shape(1))};
  }

  Recurrence recurrence(const Buffer& out, const std::vector<Buffer>& inputs,
                        const std::vector<Buffer>& kept, const Buffer& entries, int planes) {
    const Limits& limits = cpu_model.limits();
    require(limits.checkpoints && limits.kept_rows <= limits.max_batch_tokens,
            "the plan has no recurrent state, or keeps more rows than a step has");
    require(inputs.size() <= kMostInputs && kept.size() == inputs.size(), "too many inputs");
    require(planes > 0 && entries.shape(1) % planes == 0, "a state's planes are of one width");
    const Rows states = rows(entries, limits.max_running_requests + limits.checkpoints);
    Recurrence op{step(out), {}, {states, planes, states.width / planes}, {}};
    for (size_t i = 0; i < inputs.size(); ++i) {
      op.in[i] = step(inputs[i]), op.kept[i] = rows(kept[i], limits.kept_rows);
      require(op.in[i].width == op.kept[i].width, "an input is kept whole");
    }
    return op;
  }

  template <class... Op>
  void add(const Op&... op) {
    const auto lock = device->claim();
    cpu_model.add(op...);
  }

  void idle() {
    const auto lock = device->claim();
    nb::gil_scoped_release release;
    cpu_model.idle();
  }

  void forward(std::vector<NewSequence> admitted, std::vector<ScheduledSequence> scheduled) {
    const auto lock = device->claim();
    nb::gil_scoped_release release;
    cpu_model.forward(std::move(admitted), std::move(scheduled));
  }

  void forward_part(std::vector<NewSequence> admitted, std::vector<ScheduledSequence> scheduled,
                    size_t first, size_t end) {
    const auto lock = device->claim();
    nb::gil_scoped_release release;
    cpu_model.forward_part(std::move(admitted), std::move(scheduled), first, end);
  }

  Masks by_sequence(const std::map<size_t, Mask>& masks) const {
    Masks by_sequence(cpu_model.sequence_count());
    for (const auto& [seq, mask] : masks) {
      require(seq < by_sequence.size() && mask.size() >= ceil_div<size_t>(cpu_model.vocab(), 32),
              "a mask has no sequence, or is shorter than the vocabulary");
      by_sequence[seq] = reinterpret_cast<const uint32_t*>(mask.data());
    }
    return by_sequence;
  }

  nb::list sample(const std::map<size_t, Mask>& masks) {
    const auto lock = device->claim();
    const auto bits = by_sequence(masks);
    return to_python(without_gil([&] { return cpu_model.sample(bits); }));
  }

  nb::list accept(const Nodes& nodes, const std::map<size_t, Mask>& masks) {
    const auto lock = device->claim();
    const auto bits = by_sequence(masks);
    const auto accepted = acceptances(nodes);
    return to_python(without_gil([&] { return cpu_model.accept(accepted, bits); }));
  }

  std::pair<std::vector<std::vector<int>>, std::vector<std::vector<float>>> top_logits(int top) {
    const auto lock = device->claim();
    nb::gil_scoped_release release;
    std::vector<std::vector<int>> ids;
    std::vector<std::vector<float>> logprobs;
    for (const SampleTask& task : cpu_model.top_logits(top)) {
      ids.emplace_back(task.top, 0);
      logprobs.emplace_back(task.top, kFloorLogprob);
      if (task.fault) continue;
      std::copy_n(task.score->top_ids, task.top, ids.back().begin());
      std::copy_n(task.score->top, task.top, logprobs.back().begin());
    }
    return {ids, logprobs};
  }

  void set_adapter(int slot, const std::vector<AdapterPart>& parts) {
    const auto lock = device->claim();
    cpu_model.adapters().clear(slot);
    for (const auto& [weight, part, a, b, first_half] : slot_parts[slot] = parts) {
      require(a.shape(1) < 1 << 24 && b.shape(0) < 1 << 24 && 0 < b.shape(1) &&
                  b.shape(1) < 1 << 12 && 2 * b.shape(1) <= a.shape(0) * kHalfPanel,
              "an adapter's A and B do not agree");
      const int rank = static_cast<int>(2 * b.shape(1)), half_count = static_cast<int>(b.shape(0));
      cpu_model.adapters().set(slot, weight, part,
                               {a.data(), b.data(), rank, first_half, half_count},
                               static_cast<int>(a.shape(1)));
    }
  }

  std::shared_ptr<Device> device;
  CpuModel cpu_model;
  std::map<int, std::vector<AdapterPart>> slot_parts;  // keeps each slot's arrays alive
};

void bind_values(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("bfloat16", Format::kBf16)
      .value("bfloat12", Format::kBf12)
      .value("float16", Format::kFp16)
      .value("float32", Format::kFp32)
      .value("e4m3", Format::kE4m3)
      .value("int8", Format::kInt8)
      .value("nibble", Format::kNibble);
  using Function = Activation::Function;
  nb::enum_<Function>(m, "Function")
      .value("identity", Function::kIdentity)
      .value("silu", Function::kSilu)
      .value("gelu_tanh", Function::kGeluTanh)
      .value("gelu", Function::kGelu)
      .value("relu2", Function::kRelu2)
      .value("sigmoid", Function::kSigmoid)
      .value("soft_cap", Function::kSoftCap)
      .value("clamped_swiglu", Function::kClampedSwiglu)
      .value("clamped_silu", Function::kClampedSilu);
  nb::class_<Activation>(m, "Activation")
      .def(nb::init<Function, float, float, float>(), "function"_a, "limit"_a, "alpha"_a,
           "shift"_a);

  nb::enum_<Over>(m, "Over")
      .value("step", Over::kStep)
      .value("logit", Over::kLogit)
      .value("gathered", Over::kGathered);

  nb::enum_<Lookup>(m, "Lookup")
      .value("token_ids", Lookup::kTokens)
      .value("positions", Lookup::kPositions)
      .value("token_type_ids", Lookup::kTokenTypes);

  nb::class_<Limits>(m, "Limits")
      .def(nb::init<int, int, int, int, int, int, int, int, int>(), "max_running_requests"_a,
           "max_batch_tokens"_a, "logit_rows"_a, "context"_a, "pages"_a, "gathered_rows"_a = 0,
           "earlier_nodes"_a = 0, "checkpoints"_a = 0, "kept_rows"_a = 0)
      .def_rw("image_slots", &Limits::image_slots)
      .def_rw("image_token", &Limits::image_token);
  nb::class_<Recurrence>(m, "Recurrence");
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<int, size_t, int, int, int, bool, bool>(), "group"_a, "offset"_a, "heads"_a,
           "key_dim"_a, "value_dim"_a, "latent"_a = false, "fp8"_a = false);
  nb::class_<Entries>(m, "Entries");
  nb::enum_<RouterScore>(m, "RouterScore")
      .value("softmax", RouterScore::kSoftmax)
      .value("sigmoid", RouterScore::kSigmoid)
      .value("sqrtsoftplus", RouterScore::kSqrtSoftplus);
  nb::class_<Routing>(m, "Routing")
      .def(nb::init<int, RouterScore, bool, float, int, int, int>(), "top_k"_a, "score"_a,
           "normalize"_a, "scale"_a, "groups"_a, "kept_groups"_a, "group_best"_a);
  nb::class_<Sampling>(m, "Sampling")
      .def(nb::init<float, float, float, int, float, float, float, uint64_t, bool>(),
           "temperature"_a, "top_p"_a, "min_p"_a, "top_k"_a, "repetition_penalty"_a,
           "frequency_penalty"_a, "presence_penalty"_a, "key"_a, "original_logprobs"_a = false);
  using Ids = Ints32;
  using Spans = decltype(NewSequence::spans);
  nb::class_<NewSequence>(m, "NewSequence")
      .def(nb::init<int, Ids, int, int, Sampling, Ids, std::vector<float>, Ids, int,
                    std::optional<int>, Ids, int, Spans, int>(),
           "req_index"_a, "tokens"_a, "prompt_length"_a, "cached"_a = 0,
           "sampling"_a = NewSequence{}.sampling, "bias_ids"_a = Ids{},
           "biases"_a = std::vector<float>{}, "stop_ids"_a = Ids{}, "min_new_tokens"_a = 0,
           "top"_a = nb::none(), "named"_a = Ids{}, "checkpoint"_a = kZeroState,
           "spans"_a = Spans{}, "second_segment"_a = 0)
      .def_rw("rope_positions", &NewSequence::rope_positions);
  using Tree = decltype(ScheduledSequence::tree);
  nb::class_<ScheduledSequence>(m, "ScheduledSequence")
      .def(nb::init<int, int, Ids, bool, int, int, Tree, Ids, Checkpoints, std::optional<int>>(),
           "req_index"_a, "rows"_a, "pages"_a, "sample"_a, "score_from"_a, "scored"_a,
           "tree"_a = Tree{}, "tokens"_a = Ids{}, "checkpoints"_a = Checkpoints{},
           "pooled_row"_a = nb::none())
      .def_rw("image_slots", &ScheduledSequence::image_slots);
}

// For the torch executor. A CpuModel has a builder of its own.
void bind_batch_builder(nb::module_& m) {
  nb::class_<BatchBuilder>(m, "BatchBuilder")
      .def(nb::init<const Limits&, std::vector<int>, int>(), "limits"_a, "windows"_a, "vocab"_a)
      .def(
          "build",
          [](BatchBuilder& self, std::vector<NewSequence> admitted,
             std::vector<ScheduledSequence> scheduled, int short_rows) -> NamedArrays {
            self.build(std::move(admitted), std::move(scheduled), short_rows);
            const BatchArrays& a = self.arrays();
            return {{"tokens", bytes_of(a.tokens)},
                    {"positions", bytes_of(a.positions)},
                    {"last_visible", bytes_of(a.last_visible)},
                    {"token_types", bytes_of(a.token_types)},
                    {"rope_positions", bytes_of(a.rope_positions)},
                    {"image_slots", bytes_of(a.image_slots)},
                    {"slots", bytes_of(a.slots)},
                    {"parent_slots", bytes_of(a.parent_slots)},
                    {"parents", bytes_of(a.parents)},
                    {"logits_indices", bytes_of(a.logits_indices)},
                    {"first_rows", bytes_of(a.first_rows)},
                    {"spans", bytes_of(a.spans)},
                    {"new_pages", bytes_of(a.new_pages)},
                    {"tasks", bytes_of(a.tasks)}};
          },
          "admitted"_a, "scheduled"_a, "short_rows"_a)
      .def(
          "accept",
          [](BatchBuilder& self, const Nodes& nodes) -> NamedArrays {
            self.accept(acceptances(nodes));
            return {{"tasks", bytes_of(self.arrays().tasks)},
                    {"moves", bytes_of(self.arrays().moves)}};
          },
          "nodes"_a)
      .def("state_arrays", [](BatchBuilder& self) { return named_arrays(self.state_arrays()); })
      .def("take_replay", [](BatchBuilder& self) { return named_arrays(self.take_replay()); })
      .def("commit", [](BatchBuilder& self) { self.commit(); })
      .def("discard", &BatchBuilder::discard);
}

void bind_compression(nb::class_<PyCpuModel>& cpu_model) {
  cpu_model.def(
      "compress",
      [](PyCpuModel& m, const Recurrence& base, Floats position_bias, int ratio) {
        require(position_bias.size() == static_cast<size_t>(ratio) * base.in[0].width,
                "each place in a group needs its bias");
        m.add(Compress{base, m.floats(position_bias), ratio});
      },
      "base"_a, "position_bias"_a, "ratio"_a);
  cpu_model.def(
      "entries",
      [](PyCpuModel& m, Buffer newest, const Cache& cache, int ratio) {
        return Entries{m.step(newest), cache, ratio};
      },
      "newest"_a.noconvert(), "cache"_a, "ratio"_a);
  cpu_model.def(
      "store_entry",
      [](PyCpuModel& m, const Entries& entries, Buffer x, Buffer angles) {
        m.add(StoreEntry{entries, m.step(x), m.step(angles)});
      },
      "entries"_a, "x"_a.noconvert(), "angles"_a.noconvert());
  cpu_model.def(
      "compressed_attention",
      [](PyCpuModel& m, Buffer out, Buffer q, Buffer k, Buffer angles, Buffer back_angles,
         const Cache& cache, float scale, int window, Floats sinks, std::optional<Entries> entries,
         std::optional<Buffer> chosen, const std::vector<Buffer>& carried) {
        CompressedAttention op{{}, entries.value_or(Entries{}), m.step(back_angles)};
        op.out = m.step(out), op.q = m.step(q), op.k = m.step(k), op.angles = m.step(angles);
        op.cache = cache, op.scale = scale, op.window = window, op.interleaved = true;
        op.heads = static_cast<int>(sinks.size()), op.sinks = m.floats(sinks);
        op.chosen = m.step(chosen);
        std::vector<Rows> moved;
        for (const Buffer& buffer : carried) moved.push_back(m.step(buffer));
        m.add(op, moved);
      },
      "out"_a.noconvert(), "q"_a.noconvert(), "k"_a.noconvert(), "angles"_a.noconvert(),
      "back_angles"_a.noconvert(), "cache"_a, "scale"_a, "window"_a, "sinks"_a, "entries"_a.none(),
      "chosen"_a.noconvert().none(), "carried"_a.noconvert());
}

void bind_streams(nb::class_<PyCpuModel>& cpu_model) {
  const auto out = "out"_a.noconvert(), x = "x"_a.noconvert();
  cpu_model.def(
      "stream_weights",
      [](PyCpuModel& m, Buffer out, Buffer x, Buffer logits, Floats scales, Floats bias,
         int streams, int iterations, float eps, float norm_eps) {
        const bool only_reads = out.shape(1) == static_cast<size_t>(streams);
        require(bias.size() == out.shape(1) && scales.size() == (only_reads ? 1u : 3u),
                "each weight needs a bias, and each kind of them a scale");
        m.add(StreamWeights{m.step(out), m.step(x), m.step(logits), m.floats(scales),
                            m.floats(bias), streams, iterations, eps, norm_eps});
      },
      out, x, "logits"_a.noconvert(), "scales"_a, "bias"_a, "streams"_a, "iterations"_a, "eps"_a,
      "norm_eps"_a);
  cpu_model.def(
      "mix_streams",
      [](PyCpuModel& m, Buffer out, Buffer x, Buffer weights, std::optional<Buffer> add,
         std::optional<Buffer> gates, int streams) {
        m.add(MixStreams{m.step(out), m.step(x), m.step(weights), m.step(add), m.step(gates),
                         streams});
      },
      out, x, "weights"_a.noconvert(), "add"_a.noconvert().none(), "gates"_a.noconvert().none(),
      "streams"_a);
}

void bind_adapters(nb::class_<PyCpuModel>& cpu_model) {
  cpu_model
      .def(
          "enable_adapters",
          [](PyCpuModel& m, int slots, int rank, int row_sets) {
            const auto lock = m.device->claim();
            m.cpu_model.enable_adapters(slots, rank, row_sets);
          },
          "slots"_a, "rank"_a, "row_sets"_a)
      .def(
          "add_adapted_weight",
          [](PyCpuModel& m, int columns, int parts) {
            const auto lock = m.device->claim();
            return m.cpu_model.adapters().add_weight(columns, parts);
          },
          "columns"_a, "parts"_a)
      .def("set_adapter", &PyCpuModel::set_adapter, "slot"_a, "parts"_a)
      .def(
          "assign_adapters",
          [](PyCpuModel& m, const std::vector<Ints32>& slots) {
            const auto lock = m.device->claim();
            m.cpu_model.adapters().assign(slots);
          },
          "slots"_a);
}

// Buffers are written to, so a converted copy would be of no use: they are taken as they are.
void bind_ops(nb::class_<PyCpuModel>& cpu_model) {
  const auto out = "out"_a.noconvert(), x = "x"_a.noconvert();
  const auto over = "over"_a = Over::kStep;
  cpu_model.def(
      "embed",
      [](PyCpuModel& m, Buffer out, const Weight& table, float scale, int first, Lookup by,
         int padding) { m.add(Embed{m.step(out), m.matrix(table), scale, first, by, padding}); },
      out, "table"_a, "scale"_a, "first"_a = 0, "by"_a = Lookup::kTokens, "padding"_a = -1);
  cpu_model.def(
      "angles",
      [](PyCpuModel& m, Buffer out, Floats frequencies, float magnitude, int ratio,
         const Ints32& axes) {
        require(out.shape(1) == 2 * frequencies.size(), "each frequency gives two columns");
        require(axes.empty() || axes.size() == frequencies.size(), "each frequency has an axis");
        for (int32_t axis : axes) require(0 <= axis && axis < kRopeAxes, "there is no such axis");
        m.add(Angles{m.step(out), m.floats(frequencies), magnitude, ratio,
                     axes.empty() ? nullptr : m.hold(axes).data()});
      },
      out, "frequencies"_a, "magnitude"_a, "ratio"_a = 1, "axes"_a = Ints32{});
  cpu_model.def(
      "norm",
      [](PyCpuModel& m, Buffer out, Buffer x, std::optional<Buffer> add, float scale, Floats gain,
         float eps, std::optional<int> group, std::optional<Floats> bias, bool centered,
         std::optional<Buffer> mean_square, Over over) {
        require(over == Over::kStep || (over == Over::kLogit && !add && !mean_square),
                "a norm cannot run on these rows");
        require(!bias || bias->size() == gain.size(), "a norm's bias is as long as its gain");
        const int size = static_cast<int>(std::min(gain.size(), x.shape(1) + 1));
        m.add(Norm{m.over(out, over), m.over(x, over), m.step(add), scale,
                   List<float>{m.floats(gain), size}, group.value_or(size), eps,
                   bias ? m.floats(*bias) : nullptr, centered, m.step(mean_square), over});
      },
      out, x, "add"_a.noconvert().none(), "scale"_a, "gain"_a, "eps"_a, "group"_a = nb::none(),
      "bias"_a = nb::none(), "centered"_a = false, "mean_square"_a.noconvert() = nb::none(), over);
  cpu_model.def(
      "sum_squares",
      [](PyCpuModel& m, Buffer out, Buffer x, int at, float scale) {
        m.add(SumSquares{m.step(out), m.step(x), at, scale});
      },
      out, x, "at"_a, "scale"_a);
  cpu_model.def(
      "multiply",
      [](PyCpuModel& m, Buffer out, Buffer x, std::optional<Buffer> y, Activation activation,
         float scale, Over over) {
        m.add(Multiply{m.over(out, over), m.over(x, over), y ? m.over(*y, over) : Rows{},
                       activation, scale, over});
      },
      out, x, "y"_a.noconvert().none(), "activation"_a, "scale"_a, over);
  cpu_model.def(
      "select", [](PyCpuModel& m, Buffer out, Buffer x) { m.add(Select{m.logit(out), m.step(x)}); },
      out, x);
  cpu_model.def(
      "pool_rows",
      [](PyCpuModel& m, Buffer out, Buffer x, bool maximum) {
        m.add(PoolRows{m.logit(out), m.step(x), maximum});
      },
      out, x, "maximum"_a);
  cpu_model.def(
      "add",
      [](PyCpuModel& m, Buffer out, Buffer x, std::optional<Buffer> add, float scale) {
        m.add(Add{m.step(out), m.step(x), m.step(add), scale});
      },
      out, x, "add"_a.noconvert().none(), "scale"_a);
  cpu_model.def(
      "store_hidden",
      [](PyCpuModel& m, Buffer x, HiddenPool states, bool on_logit_rows, int offset,
         bool integers) {
        const Rows rows = on_logit_rows ? m.logit(x) : m.step(x);
        m.add(StoreHidden{rows, m.states(states), on_logit_rows, offset, integers});
      },
      x, "states"_a.noconvert(), "on_logit_rows"_a, "offset"_a = 0, "integers"_a = false);
  cpu_model.def(
      "load_hidden",
      [](PyCpuModel& m, Buffer out, HiddenPool states) {
        m.add(LoadHidden{m.step(out), m.states(states)});
      },
      out, "states"_a.noconvert());
  cpu_model.def(
      "load_image",
      [](PyCpuModel& m, Buffer out, HiddenPool pool, int offset, bool adds) {
        require(std::cmp_greater_equal(pool.shape(0), m.cpu_model.limits().image_slots) &&
                    pool.shape(1) < 1 << 24,
                "each image slot needs its features");
        const HiddenStates features{reinterpret_cast<Bf16*>(m.hold(pool).data()),
                                    static_cast<int>(pool.shape(1))};
        m.add(LoadImage{m.step(out), features, offset, adds});
      },
      out, "features"_a.noconvert(), "offset"_a, "adds"_a);
  cpu_model.def("skip", [](PyCpuModel& m) {
    const auto lock = m.device->claim();
    m.cpu_model.skip();
  });
  cpu_model.def(
      "clamp",
      [](PyCpuModel& m, Buffer out, Buffer x, float low, float high) {
        m.add(Clamp{m.step(out), m.step(x), low, high});
      },
      out, x, "low"_a, "high"_a);
  cpu_model.def(
      "linear",
      [](PyCpuModel& m, Buffer out, Buffer x, const Weight& weight, Activation activation,
         float scale, Over over, std::optional<std::pair<int, int>> adapted) {
        Linear op{m.over(out, over), m.over(x, over), m.matrix(weight), activation, scale, over};
        if (adapted)
          op.lora = m.cpu_model.adapters().lora(adapted->first, op.x.width, adapted->second);
        m.add(op);
      },
      out, x, "weight"_a, "activation"_a.sig("...") = Activation{}, "scale"_a = 1.0f, over,
      "adapted"_a = nb::none());
  cpu_model.def(
      "head_linear",
      [](PyCpuModel& m, Buffer out, Buffer x, const std::vector<Weight>& weights, int kept) {
        m.add(HeadLinear{m.step(out), m.step(x), m.matrices(weights), kept});
      },
      out, x, "weights"_a, "kept"_a);
  const auto choices = "choices"_a.noconvert(), results = "results"_a.noconvert();
  cpu_model.def(
      "route",
      [](PyCpuModel& m, Buffer choices, Buffer logits, const Routing& routing,
         std::optional<Floats> bias, Over over, std::optional<Floats> scales,
         std::optional<Buffer> listed) {
        require(!bias || bias->size() == logits.shape(1), "each expert needs a bias");
        require(!scales || scales->size() == logits.shape(1), "each expert needs a scale");
        m.add(Route{m.over(choices, over), m.over(logits, over), routing,
                    bias ? m.floats(*bias) : nullptr, scales ? m.floats(*scales) : nullptr, over,
                    listed ? m.over(*listed, over) : Rows{}});
      },
      choices, "logits"_a.noconvert(), "routing"_a, "bias"_a.none(), over, "scales"_a = nb::none(),
      "listed"_a.noconvert() = nb::none());
  cpu_model.def(
      "experts",
      [](PyCpuModel& m, Buffer results, Buffer inner, Buffer x, Buffer choices,
         const std::vector<Weight>& gate_up, const std::vector<Weight>& down, int first,
         Activation activation, Over over) {
        m.add(Experts{m.assignments(results, choices, over), m.assignments(inner, choices, over),
                      m.over(x, over), m.over(choices, over), m.matrices(gate_up), m.matrices(down),
                      first, activation, over});
      },
      results, "inner"_a.noconvert(), x, choices, "gate_up"_a, "down"_a, "first"_a, "activation"_a,
      over);
  cpu_model.def(
      "combine",
      [](PyCpuModel& m, Buffer out, Buffer results, Buffer choices, std::optional<Buffer> shared,
         Over over) {
        m.add(Combine{m.over(out, over), m.assignments(results, choices, over),
                      m.over(choices, over), shared ? m.over(*shared, over) : Rows{}, over});
      },
      out, results, choices, "shared"_a.noconvert().none(), over);
  cpu_model.def("recurrence", &PyCpuModel::recurrence, out, "inputs"_a.noconvert(),
                "kept"_a.noconvert(), "entries"_a.noconvert(), "planes"_a);
  cpu_model.def(
      "short_conv",
      [](PyCpuModel& m, const Recurrence& base, Floats taps, std::optional<Floats> bias,
         bool silu) {
        const size_t channels = base.state.width;
        require(taps.size() == (base.state.planes + 1) * channels &&
                    (!bias || bias->size() == channels),
                "each channel needs its taps and its bias");
        m.add(ShortConv{base, m.floats(taps), bias ? m.floats(*bias) : nullptr, silu});
      },
      "base"_a, "taps"_a, "bias"_a.none(), "silu"_a);
  cpu_model.def(
      "linear_attention",
      [](PyCpuModel& m, const Recurrence& base, Floats rates, Floats dt_bias,
         std::optional<Floats> skip, int key_dim, int value_dim) {
        const size_t heads = base.in[LinearAttention::kDt].width;
        require(
            rates.size() == heads && dt_bias.size() == heads && (!skip || skip->size() == heads),
            "each head needs its rate, its bias and its skip");
        m.add(LinearAttention{base, m.floats(rates), m.floats(dt_bias),
                              skip ? m.floats(*skip) : nullptr, key_dim, value_dim});
      },
      "base"_a, "rates"_a, "dt_bias"_a, "skip"_a.none(), "key_dim"_a, "value_dim"_a);
  cpu_model.def(
      "drop_rows",
      [](PyCpuModel& m, const std::vector<Buffer>& carried) {
        std::vector<Rows> moved;
        for (const Buffer& buffer : carried) moved.push_back(m.step(buffer));
        const auto lock = m.device->claim();
        m.cpu_model.drop_rows(moved);
      },
      "carried"_a.noconvert());
  cpu_model.def(
      "all_reduce",
      [](PyCpuModel& m, Buffer x, std::shared_ptr<PyMailboxes> boxes, int first, int count) {
        m.add(AllReduce{m.step(x), m.hold(boxes).get(), first, count});
      },
      x, "boxes"_a, "first"_a, "count"_a);
  cpu_model.def(
      "call", [](PyCpuModel& m, std::function<int(int)> f, Over over) { m.add(Call{f, over}); },
      "function"_a, over);
  cpu_model.def(
      "attention",
      [](PyCpuModel& m, Buffer out, Buffer q, std::optional<Buffer> k, std::optional<Buffer> v,
         std::optional<Buffer> angles, const Cache& cache, int heads, float scale, int window,
         bool interleaved, bool skips_first, const std::vector<Buffer>& carried, bool leading,
         bool chunked, std::optional<Floats> sinks, float tuning_scale, int tuning_period,
         std::optional<Buffer> chosen, int block, bool bidirectional) {
        require(!sinks || sinks->size() == static_cast<size_t>(heads), "each head has one sink");
        std::vector<Rows> moved;
        for (const Buffer& buffer : carried) moved.push_back(m.step(buffer));
        m.add(Attention{m.step(out), m.step(q), m.step(k), m.step(v), m.step(angles), cache, heads,
                        scale, window, interleaved, skips_first, leading, chunked,
                        sinks ? m.floats(*sinks) : nullptr, tuning_scale, tuning_period,
                        m.step(chosen), block, bidirectional},
              moved);
      },
      out, "q"_a.noconvert(), "k"_a.noconvert().none(), "v"_a.noconvert().none(),
      "angles"_a.noconvert().none(), "cache"_a, "heads"_a, "scale"_a, "window"_a, "interleaved"_a,
      "skips_first"_a = false, "carried"_a.noconvert() = nb::list(), "leading"_a = false,
      "chunked"_a = false, "sinks"_a = nb::none(), "tuning_scale"_a = 0.0f, "tuning_period"_a = 1,
      "chosen"_a.noconvert() = nb::none(), "block"_a = 1, "bidirectional"_a = false);
  cpu_model.def(
      "indexer",
      [](PyCpuModel& m, Buffer out, Buffer q, Buffer k, std::optional<Buffer> weights,
         Buffer angles, const Cache& cache, int heads, bool interleaved, bool leading,
         bool skips_first, int block, int local_blocks, size_t most_scores,
         std::optional<Entries> entries) {
        Attention scoring{};
        scoring.q = m.step(q), scoring.k = m.step(k), scoring.angles = m.step(angles);
        scoring.cache = cache, scoring.heads = heads, scoring.skips_first = skips_first;
        scoring.interleaved = interleaved, scoring.leading = leading;
        m.add(Indexer{m.step(out), m.step(weights), scoring, block, local_blocks, most_scores,
                      entries.value_or(Entries{})});
      },
      out, "q"_a.noconvert(), "k"_a.noconvert(), "weights"_a.noconvert().none(),
      "angles"_a.noconvert(), "cache"_a, "heads"_a, "interleaved"_a, "leading"_a, "skips_first"_a,
      "block"_a, "local_blocks"_a, "most_scores"_a, "entries"_a = nb::none());
  bind_compression(cpu_model);
  bind_streams(cpu_model);
}

}  // namespace
}  // namespace ferrule

NB_MODULE(_native, m) {
  using namespace ferrule;
  nb::set_leak_warnings(false);  // An executor that was never closed is still held by its thread.
  bind_values(m);
  bind_batch_builder(m);
  m.def("pin_thread", &pin_thread, "cpu"_a);
  m.def("kernel_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet& set : usable_kernel_sets()) names.push_back(set.name);
    return names;
  });

  nb::class_<Weight>(m, "Weight").def_prop_ro("nbytes", [](const Weight& weight) {
    return weight.matrix.panel_bytes * weight.matrix.panels;
  });
  nb::class_<Device>(m, "Device")
      .def(nb::new_([](const std::vector<int>& cpus, const std::vector<int>& nodes) {
             require(!cpus.empty() && cpus.size() <= 4096, "the number of threads is out of range");
             return std::make_shared<Device>(cpus, nodes);
           }),
           "cpus"_a, "nodes"_a = nb::list())
      .def_prop_ro("threads", [](const Device& self) { return self.pool.threads(); })
      .def(
          "read_rate",
          [](Device& self, const std::string& kernels, size_t bytes) {
            const auto lock = self.claim();
            return read_rate(kernels_named(kernels).peaks, self.pool, bytes);
          },
          "kernels"_a, "bytes"_a)
      .def(
          "arithmetic_rates",
          [](Device& self, const std::string& kernels) {
            const auto lock = self.claim();
            return arithmetic_rates(kernels_named(kernels).peaks, self.pool);
          },
          "kernels"_a)
      .def("start_task_log",
           [](Device& self) {
             const auto lock = self.claim();
             self.pool.log = &self.log;
           })
      .def("finish_task_log",
           [](Device& self) {
             const auto lock = self.claim();
             self.pool.log = nullptr;
             return std::exchange(self.log.jobs, {});
           })
      .def("quantize", &quantize, "kernels"_a, "format"_a, "values"_a, "bits"_a, "reaches"_a,
           "codes"_a.noconvert(), "scales"_a.noconvert(), "rotated"_a, "bend"_a, "table"_a)
      .def("pack_blocks", &pack_blocks, "types"_a, "first_column"_a, "columns"_a, "blocks"_a,
           "bias"_a.none(), "gated"_a)
      .def("pack", &pack_weight, "format"_a, "columns"_a, "values"_a, "bias"_a = nb::none(),
           "gated"_a = false, "group"_a = 0, "scales"_a = nb::list(), "zeros"_a = nb::list(),
           "factors"_a = nb::none(), "order"_a = nb::none(), "table"_a = nb::list(),
           "rotated"_a = false, "power_scales"_a = false, "kernels"_a = "portable");

  const auto waits = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<PyMailboxes>(m, "Mailboxes")
      .def(nb::init<Output<uint8_t>, int, int, size_t>(), "memory"_a.noconvert(), "ranks"_a,
           "rank"_a, "box_bytes"_a)
      .def_static("bytes_for", &Mailboxes::bytes_for, "ranks"_a, "box_bytes"_a)
      .def("claim", &Mailboxes::claim, waits)
      .def("post", &Mailboxes::post)
      .def("take", &Mailboxes::take, "first"_a, "count"_a, waits);

  nb::class_<PyCpuModel> cpu_model(m, "CpuModel");
  cpu_model
      .def(nb::init<std::shared_ptr<Device>, const std::string&, const Limits&, std::vector<int>,
                    size_t, const Buffer&, int, const Counter&, std::optional<int>>(),
           "device"_a, "kernels"_a, "limits"_a, "windows"_a, "page_bytes"_a, "logits"_a.noconvert(),
           "sampled_vocab"_a, "heartbeat"_a.noconvert(), "vocab"_a = nb::none())
      .def("forward", &PyCpuModel::forward, "admitted"_a, "scheduled"_a)
      .def("forward_part", &PyCpuModel::forward_part, "admitted"_a, "scheduled"_a, "first"_a,
           "end"_a)
      .def("idle", &PyCpuModel::idle)
      .def("sample", &PyCpuModel::sample, "masks"_a,
           nb::sig(
               "def sample(self, masks: collections.abc.Mapping[int, object]) -> list[typing.Any]"))
      .def("accept", &PyCpuModel::accept, "nodes"_a, "masks"_a,
           nb::sig("def accept(self, nodes: dict[int, int], "
                   "masks: collections.abc.Mapping[int, object]) -> list[typing.Any]"))
      .def("top_logits", &PyCpuModel::top_logits, "top"_a)
      .def(
          "pool",
          [](PyCpuModel& self) {
            const size_t pages = self.cpu_model.limits().pages;
            return nb::ndarray<nb::numpy, uint8_t>(self.cpu_model.pool(),
                                                   {pages, self.cpu_model.page_stride()});
          },
          nb::rv_policy::reference_internal)
      .def("replay",
           [](PyCpuModel& self) {
             const auto lock = self.device->claim();
             without_gil([&] { self.cpu_model.replay(); });
           })
      .def("discard_scratch",
           [](PyCpuModel& self) {
             const auto lock = self.device->claim();
             self.cpu_model.discard_scratch();
           })
      .def("op_seconds", [](PyCpuModel& self) {
        const auto lock = self.device->claim();
        return self.cpu_model.op_seconds();
      });
  bind_ops(cpu_model);
  bind_adapters(cpu_model);
}
