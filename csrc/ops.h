// What a kernel is given. The CpuModel has checked every size and index in here.
#pragma once

#include <cstddef>
#include <cstdint>

#include "matrix.h"
#include "numbers.h"
#include "pool.h"

namespace ferrule {

constexpr int kPage = 16;       // slots in a page
constexpr int kKeyBlock = 256;  // positions whose softmax is taken together
constexpr int kQueryTile = 48;  // query vectors in one attention task
constexpr int kMostTop = 128;   // alternatives that a TokenLogprobs can hold
constexpr int kRopeAxes = 3;    // time, row and column
constexpr float kFloorLogprob = -9999;

template <class T>
struct List {
  const T* data;
  int size;
};

// Columns of a buffer.
struct Rows {
  float* data;
  size_t stride;
  int width;
  [[gnu::always_inline]] float* operator[](size_t row) const { return data + row * stride; }
};

// One sequence's rows. Row i keeps its KV at index start + i of each page table.
struct Sequence {
  const int32_t* const* page_tables;  // by cache group. An entry behind a window means nothing.
  int start;
  int first_row;
  int rows;
  int chain;               // so many rows lie at their positions, and each follows the one before
  int root;                // node n of its tree has index root + 1 + n
  const int32_t* parents;  // of each node, also of earlier steps'; -1 is the root

  [[gnu::always_inline]] int index(int row) const { return start + row - first_row; }
};

constexpr int32_t kSameState = -1;  // as a source: what the update before left
constexpr int32_t kZeroState = -2;  // only a run's first update has this source
constexpr int kMostTargets = 3;     // the live state, a checkpoint to cache and one to export
constexpr int kMostInputs = 6;      // of a Recurrence

// Advances a recurrent state by one row. It reads and writes these entries of the pool.
struct StateUpdate {
  int32_t row, source;
  int32_t targets[kMostTargets] = {-1, -1, -1};  // the unused ones come last
};

// Run r, which is one sequence's, has the updates from starts[r] to starts[r + 1].
struct StateRuns {
  int count = 0;
  const int32_t* starts = nullptr;
  const StateUpdate* updates = nullptr;
};

// Which rows an op works on. As ferrule.program.values.Rows.
enum class Over { kStep, kLogit, kGathered };

struct Batch {
  int rows;
  const int32_t* tokens;
  const int32_t* positions;
  const int32_t* owners;        // each row's sequence
  const int32_t* slots;         // [cache group][row]
  const int32_t* parent_slots;  // in group 0; negative if the row has no parent
  uint8_t* faults;              // set for a row whose values are not finite
  int sequence_count;
  const Sequence* sequences;
  int logit_rows;
  const int32_t* logits_indices;  // the row behind each logit row
  int gathered_rows = 0;
  StateRuns states{};
  const int32_t* last_visible = nullptr;  // the last position of the row's span, or else its own
  const int32_t* token_types = nullptr;
  const int32_t* rope_positions = nullptr;  // [row][kRopeAxes]
  const int32_t* image_slots = nullptr;     // negative for a row of text; null if all rows are

  [[gnu::always_inline]] int count(Over over) const {
    return over == Over::kStep ? rows : over == Over::kLogit ? logit_rows : gathered_rows;
  }
};

// One layer's part of each page: [head][keys, values]. Keys are [dim pair][slot][2] and values are
// [slot pair][dim][2]: each is the panel of a small matrix product.
struct Cache {
  int group;      // whose page tables it goes by
  size_t offset;  // in bytes, within a page
  int heads, key_dim, value_dim;
  bool latent;  // a value is the front of its key, and is not stored
  bool fp8;

  // Set by the CpuModel.
  std::byte* pool = nullptr;
  size_t page_stride = 0;
  int null_page = 0;  // all zeros; it is read in place of the pages behind a window
  // For sparse attention, which reads scattered slots, it is [head][slot][key, value] instead.
  bool by_slot = false;

  [[gnu::always_inline]] int slot_size() const { return key_dim + (latent ? 0 : value_dim); }
};

struct Context {
  Pool* pool;
  Batch batch;
  std::byte* shared;  // scratch for the op as a whole
  std::byte* own;     // scratch for each thread
  size_t own_bytes;
};

// Scratch that an op needs, from any kernel set.
struct Needs {
  size_t shared_bytes, own_bytes;
};

// What a table is looked up by. As the names of ferrule.program.values.Input.
enum class Lookup { kTokens, kPositions, kTokenTypes };

struct Embed {
  Rows out;
  const Matrix* table;
  float scale;
  int first;  // the id of the table's first row. One that it lacks gives zeros.
  Lookup by;
  int padding = -1;  // as in ferrule.program.ops.Embed; -1 is none
};

// Each row's cosines, then its sines.
struct Angles {
  Rows out;
  const float* frequencies;
  float magnitude;
  int ratio = 1;                  // as in ferrule.program.ops.Angles
  const int32_t* axes = nullptr;  // of each frequency; if null, all go by the plain position
};

// x += scale * add, if there is one. Then each run of `group` columns is normed into out.
struct Norm {
  Rows out, x, add;
  float scale;
  List<float> gain;  // of one group, or of all
  int group;
  float eps;
  const float* bias;  // as long as the gain, or null
  bool centered;      // LayerNorm
  Rows mean_square;   // if given, one column that stands for the group's own
  Over over;
};

// out = zeros, but that column `at` is scale times the sum of x's squares.
struct SumSquares {
  Rows out, x;
  int at;
  float scale;
};

// As ferrule.program.rules.Curve.
struct Activation {
  enum class Function {
    kIdentity,
    kSilu,
    kGeluTanh,
    kGelu,
    kRelu2,
    kSigmoid,
    kSoftCap,
    kClampedSwiglu,
    kClampedSilu
  };
  Function function = Function::kIdentity;
  float limit = 0, alpha = 1, shift = 0;
};

// out = scale * activation(x) * y, if there is a y. One of the two may be narrower than out: each
// of its columns then serves an equal run of out's.
struct Multiply {
  Rows out, x, y;
  Activation activation;
  float scale;
  Over over;
};

struct Select {
  Rows out, x;
};

// Each logit row gets the mean, or the maximum, of x's rows from its own to the end of its span.
struct PoolRows {
  Rows out, x;
  bool maximum;
};

// out = x + scale * add, if there is one.
struct Add {
  Rows out, x, add;
  float scale;
};

// A row of bf16 for each slot of the pool. Cache group 0 gives the slots.
struct HiddenStates {
  Bf16* data;
  int width;
};

struct StoreHidden {
  Rows x;
  HiddenStates states;
  bool on_logit_rows;
  int offset;     // of its first column in a slot's row
  bool integers;  // stored as uint16, since bf16 is exact only up to 256
};

// Each row gets the state of the token before it.
struct LoadHidden {
  Rows out;
  HiddenStates states;
};

// A picture's rows are replaced by these columns of their features, or have them added.
struct LoadImage {
  Rows out;
  HiddenStates features;  // a row for each image slot
  int offset;
  bool adds;
};

struct Clamp {
  Rows out, x;
  float low, high;
};

// Copies one slot of each of these layers to another.
struct Move {
  List<Cache> layers;
  size_t from, to;
};

// An adapter's A and B for one part of a weight, in bf16. Each is in halves of a panel:
// [half][input pair][16 rows][2]. A gated weight's halves are the gate's, and then the others.
struct LoraPart {
  const uint32_t *a, *b;
  int rank;                    // even; 0 if the adapter leaves this part alone
  int first_half, half_count;  // that B covers, with zeros in the rows of other parts
};

constexpr int kAdapterTile = 4;

// Rows that use one adapter.
struct AdapterTile {
  int slot, count;
  int32_t rows[kAdapterTile];
};

struct AdapterRows {
  List<int32_t> slots;  // of each row; -1 is the base model
  List<AdapterTile> tiles;
};

struct Lora {
  const AdapterRows* rows;  // null if the linear takes no adapter
  const LoraPart* parts;    // [slot][part]
  int part_count, rank;     // the highest rank, as a multiple of 16
};

struct Linear {
  Rows out, x;
  const Matrix* weight;
  Activation activation;  // of the gate, if the weight has one; else of the scaled output
  float scale;
  Over over;
  Lora lora{};
};

// Each head of x goes through its own matrix, but for its last `kept` dims, which follow.
struct HeadLinear {
  Rows out, x;
  List<Matrix> weights;
  int kept;
};

enum class RouterScore { kSoftmax, kSigmoid, kSqrtSoftplus };

// As ferrule.program.rules.Routing.
struct Routing {
  int top_k;
  RouterScore score;
  bool normalize;
  float scale;
  int groups, kept_groups, group_best;
};

// A row of choices is the numbers of its top_k experts, best first, and then their weights.
struct Route {
  Rows choices, logits;
  Routing routing;
  const float *bias, *scales;  // for each expert, or null
  Over over;
  Rows listed;  // if any, the top_k experts that the row must take
};

// `results` and `inner` have top_k rows for each row of x. An expert that is not here gives zeros.
struct Experts {
  Rows results, inner, x, choices;
  List<Matrix> gate_up, down;
  int first;  // the number of the first of those
  Activation activation;
  Over over;
};

struct Combine {
  Rows out, results, choices, shared;
  Over over;
};

// Rotates angles.width dims of each head of q and k, stores k and v, and attends. Without k, an
// earlier op has stored them.
struct Attention {
  Rows out, q, k, v, angles;
  Cache cache;
  int heads;
  float scale;
  int window;  // 0: all of the past
  bool interleaved;
  bool skips_first;    // no row but its own sees position 0
  bool leading;        // the rotated dims are a head's first, not its last
  bool chunked;        // a row sees back to the last multiple of `window`
  const float* sinks;  // for each head, a score with no value; or null
  float tuning_scale;  // as ferrule.program.rules.TemperatureTuning; 0 is none
  int tuning_period;
  Rows chosen;  // if any: for each KV head, the blocks of positions that an Indexer chose
  int block;
  bool bidirectional = false;    // a row also sees the rest of its span, within the window
  bool logit_rows_only = false;  // the other rows store k and v, and may get no output

  // The first position that a row's mask shows.
  [[gnu::always_inline]] int oldest(int position) const {
    if (chunked) return position - position % window;
    return window && position >= window ? position + 1 - window : 0;
  }
  // And the last.
  [[gnu::always_inline]] int newest(const Batch& batch, int row) const {
    const int position = batch.positions[row];
    if (!bidirectional) return position;
    const int ahead = batch.last_visible[row] - position;
    return position + (window && ahead >= window ? window - 1 : ahead);
  }
  [[gnu::always_inline]] int most_chosen() const { return chosen.width / cache.heads * block; }
};

// Compressed entries, as ferrule.program.ops.StoreEntry keeps them.
struct Entries {
  Rows newest;
  Cache cache;  // of pieces
  int ratio;    // 0 if there are none

  // How many a row sees.
  [[gnu::always_inline]] int count(int position) const {
    return ratio ? (position + 1) / ratio : 0;
  }
};

struct StoreEntry {
  Entries entries;
  Rows x, angles;
};

// As ferrule.program.ops.CompressedAttention.
struct CompressedAttention : Attention {
  Entries entries;
  Rows back_angles;
};

// These two are as their namesakes in ferrule.program.ops.
struct StreamWeights {
  Rows out, x, logits;
  const float *scales, *bias;
  int streams, iterations;
  float eps, norm_eps;
};

struct MixStreams {
  Rows out, x, weights, add, gates;
  int streams;
};

// As ferrule.program.ops.Indexer. Its queries and keys are rotated and stored as attention's are.
struct Indexer {
  Rows out, weights;
  Attention scoring;  // with one KV head and no values
  int block, local_blocks;
  size_t most_scores;  // that the scratch memory holds
  Entries entries;     // if any, it scores them in place of positions, and stores nothing

  // The last position or entry that a row sees; -1 if it sees none.
  [[gnu::always_inline]] int last(int position) const {
    return entries.ratio ? entries.count(position) - 1 : position;
  }
  [[gnu::always_inline]] int choices() const { return weights.data ? 1 : scoring.heads; }
  // For one choice among so many positions: whole vectors of any kernel set, and one to spare.
  [[gnu::always_inline]] size_t scores_for(int positions) const {
    return (static_cast<size_t>(positions + block - 1) / block + 31) / 16 * 16;
  }
};

// One layer's part of each entry of the pool of recurrent state: [planes][width].
struct StatePlace {
  Rows entries;
  int planes, width;
};

// What every op with recurrent state has. Its rows depend on the step through `in` alone.
struct Recurrence {
  Rows out, in[kMostInputs];
  StatePlace state;
  Rows kept[kMostInputs];  // the inputs of the step's tree nodes; only the CpuModel uses them
};

struct ShortConv : Recurrence {
  const float* taps;  // [state.planes + 1][channel], for the oldest input first
  const float* bias;  // or null
  bool silu;
};

// As ferrule.program.ops.Compress. Its inputs are the values and their scores.
struct Compress : Recurrence {
  const float* position_bias;
  int ratio;
};

// As ferrule.program.ops.LinearAttention, whose inputs are these, in order.
struct LinearAttention : Recurrence {
  enum Input { kQuery, kKey, kValue, kDt, kBeta };
  const float *rates, *dt_bias;  // of each head; a rate is exp(A_log)
  const float* skip;             // Mamba-2's D. The delta rule has none, and has a beta.
  int key_dim, value_dim;
};

struct TokenLogprobs {
  float logprob;
  int top_ids[kMostTop];
  float top[kMostTop];
  float named[kMostTop];
};

struct Sampling {
  float temperature, top_p, min_p;
  int top_k;
  float repetition_penalty, frequency_penalty, presence_penalty;
  uint64_t key;
  bool original_logprobs;  // those of a temperature of 1
};

// One logit row's work: sample a token, or score the given one.
struct SampleTask {
  const float* logits;
  const Sampling* sampling;  // null: score `token`
  int position;              // of the token sampled
  List<int32_t> output, bias_ids, banned, named;
  const float* biases;
  const uint32_t* mask;  // a bit for each token, or null
  int top;
  TokenLogprobs* score;  // or null
  int token;             // a valid id even after a fault
  bool fault;
};

struct Sample {
  SampleTask* tasks;
  int count;
  int vocab, sampled_vocab;
};

// Groups of 32 floats, to codes and a scale each. As ferrule.weights.integers.IntegerQuantizer.
struct Quantize {
  Format format;
  const std::byte* values;
  size_t groups;
  int bits;  // 4 or 8
  List<float> reaches;
  uint8_t* codes;
  float* scales;  // not finite if a value is not
  bool rotated;
  float bend;
  const int8_t* table;  // each nibble's value
};

// The rows that are to be packed, by place: 32 for each panel. A null row is padding.
struct PanelRows {
  const std::byte* const* rows;
  size_t row_bytes;
  size_t ahead_bytes;  // from a row to, most likely, the same lane's in the next panel

  [[gnu::always_inline]] PanelRows of_panel(int panel) const {
    return {rows + panel * kPanel, row_bytes, ahead_bytes};
  }
};

struct Limits {
  int max_running_requests, max_batch_tokens, logit_rows, context, pages, gathered_rows;
  int earlier_nodes;    // in the trees that a step adds to
  int checkpoints = 0;  // of recurrent state; 0 if the model has none
  int kept_rows = 0;    // tree nodes whose inputs are kept for a replay on recurrent state
  int image_slots = 0;
  int image_token = 0;  // what a picture's rows look up in place of their own token

  [[gnu::always_inline]] int count(Over over) const {
    return over == Over::kStep    ? max_batch_tokens
           : over == Over::kLogit ? logit_rows
                                  : gathered_rows;
  }
};

template <class Op>
struct Kernel {
  void (*run)(const Op&, const Context&);
  Needs (*needs)(const Op&, const Context&, const Limits&);  // null: none
};

// Bare loops. The last two return how many operations they did in so many steps.
struct Peaks {
  uint32_t (*read)(const std::byte* memory, size_t bytes);
  double (*multiply_floats)(int steps);
  double (*multiply_integers)(int steps);
};

// One instruction set's kernels.
struct Kernels {
  Kernel<Embed> embed;
  Kernel<Angles> angles;
  Kernel<Norm> norm;
  Kernel<SumSquares> sum_squares;
  Kernel<Multiply> multiply;
  Kernel<Select> select;
  Kernel<PoolRows> pool_rows;
  Kernel<Add> add;
  Kernel<StoreHidden> store_hidden;
  Kernel<LoadHidden> load_hidden;
  Kernel<LoadImage> load_image;
  Kernel<Clamp> clamp;
  Kernel<Linear> linear;
  Kernel<HeadLinear> head_linear;
  Kernel<Route> route;
  Kernel<Experts> experts;
  Kernel<Combine> combine;
  Kernel<Attention> attention;
  Kernel<ShortConv> short_conv;
  Kernel<LinearAttention> linear_attention;
  Kernel<Indexer> indexer;
  Kernel<Attention> sparse_attention;
  Kernel<Compress> compress;
  Kernel<StoreEntry> store_entry;
  Kernel<CompressedAttention> compressed_attention;
  Kernel<StreamWeights> stream_weights;
  Kernel<MixStreams> mix_streams;
  Kernel<Sample> sample;
  Kernel<Move> move;
  Peaks peaks;
  void (*quantize)(const Quantize&, Pool&);
  // Each of these packs one panel. `header_bytes` are skipped before each `group_bytes` of a row.
  void (*lay_panel)(Format, const PanelRows&, size_t group_bytes, size_t header_bytes, std::byte*);
  // Finds each row's top exponent, and marks the blocks that do not fit 12 bits.
  void (*survey_bf12)(const PanelRows&, uint16_t* tops, uint8_t* raw);
  void (*encode_bf12)(const PanelRows&, const uint16_t* tops, const uint8_t* raw, std::byte*);
};

}  // namespace ferrule
