// Weights, packed in the order in which the kernels read them.
//
// A matrix has one row for each output. It is cut into panels of 32 rows, and a panel is one
// stream that runs along the inputs, with the 32 rows side by side. So each output has a vector
// lane of its own, and sums its products in the order of the inputs whatever the batch.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule {

constexpr int kPanel = 32;  // outputs in a panel
constexpr int kBlock = 16;  // inputs that a kernel takes at a time
constexpr int kSpan = 32;   // inputs are padded to a multiple of this

// A quantized panel is a run of groups: each row's scale for the group, then the group's codes.
enum class Format {
  kBf16,    // [input pair][row][2]
  kBf12,    // the same, but in most blocks three words hold four pairs; see bf12.h
  kFp16,    // [input][row]
  kFp32,    // [input][row]
  kE4m3,    // fp32 scales; [4 inputs][row][inputs 2, 0, 3, 1]
  kInt8,    // fp16 scales; [4 inputs][row][4]
  kNibble,  // fp16 scales, any 16-bit zero points; [8 inputs][row][4], inputs 0 to 3 low
  kPlanes,  // GGUF's blocks; see PlanePanel
};

// What a nibble's table adds to each value. The sums fit 6 bits, so four products fit 16.
constexpr int kNibbleOffset = 32;

// The bits that a pair of kBf12 weights keeps in place, and the value of the others. In a word,
// those others hold a third of the fourth pair.
constexpr uint32_t kBf12Kept = 0x87FF87FF, kBf12Implied = 0x38003800;

constexpr int kHalfPanel = kPanel / 2;
constexpr int kFactorSpans = 8;  // in a K-quant's block

// The record that 16 rows have for each span. A weight is scale * (code - zero) + minimum.
//
// First come, for each group, the rows' scales and then any minimums. The codes follow: their low
// 2, 4 or 8 bits in one plane, and any others in a second. A plane of b bits is [b][row][4], and
// has input 4 i + j at [i % b][row][j], from bit i / b * b on. Codes of 8 bits are signed.
struct Planes {
  enum Scales : uint8_t {
    kFloats,   // fp16
    kBytes,    // signed, and to be multiplied by the panel's factors
    kNibbles,  // likewise, but with the scale in a byte's low half and the minimum in its high half
  } scales;
  bool has_mins;
  uint8_t bits, zero, group, header_bytes;
  uint16_t bytes;
};

// Each half of a panel has its own type, since a file may mix them in a fused weight. For each span
// there is one half's record and then the other's. If either has integer scales, each 8 spans come
// after their fp16 factors: those of the 32 rows' scales, and then those of any minimums.
struct PlanePanel {
  size_t start;
  Planes planes[2];
  int factor_bytes;
  unsigned skipped_spans;  // of the first 8, by a shard that begins inside a block

  [[gnu::always_inline]] size_t span_bytes() const { return planes[0].bytes + planes[1].bytes; }
  [[gnu::always_inline]] size_t record_at(unsigned span) const {
    return span * span_bytes() + ((span + skipped_spans) / kFactorSpans + 1) * factor_bytes;
  }
  [[gnu::always_inline]] size_t factors_at(unsigned span) const {
    const unsigned inside = (span + skipped_spans) % kFactorSpans;
    return record_at(span < inside ? 0 : span - inside) - factor_bytes;
  }
};

struct Matrix {
  Format format;
  int rows;     // with `gated`, the outputs: half of the rows stored
  int columns;  // inputs
  int depth;    // columns, padded
  int panels;
  bool gated;  // each panel has 16 rows of the gate, then the 16 that they multiply
  const std::byte* data;
  size_t panel_bytes;    // for kBf12 and kPlanes, the mean
  const float* factors;  // [panel][row], or null: multiplies a row's sum
  const float* bias;     // [panel][row], or null

  int group;             // inputs that share a scale
  const int32_t* order;  // which input each column takes, or null
  bool has_zeros;
  uint8_t table[16];
  bool rotated;       // each span of inputs goes through kernels/hadamard.h first
  bool power_scales;  // the inputs' scales are powers of two; see kernels/inputs.h

  const size_t* panel_starts;  // kBf12
  const uint8_t* raw_blocks;   // kBf12: [panel][block], set where a block has all 16 bits

  // kPlanes. `group` is the least of its types', and the flags say whether any type has such.
  const PlanePanel* plane_panels;
  bool has_mins, has_bytes;
};

}  // namespace ferrule
