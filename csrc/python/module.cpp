// The Python module: its values, the batch builder, the device, and running a model.
#include "holders.h"

namespace ferrule::python {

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

}  // namespace ferrule::python

NB_MODULE(_native, m) {
  using namespace ferrule;
  using namespace ferrule::python;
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
