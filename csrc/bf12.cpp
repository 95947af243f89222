#include "bf12.h"

#include <algorithm>
#include <cstring>

#include "numbers.h"

namespace ferrule {
namespace {

using Eight = int16_t __attribute__((vector_size(16)));
using Four = uint32_t __attribute__((vector_size(16)));

constexpr int kExponentBits = 0x7F80, kOne = 0x3F80, kLowest = 112 << 7;
constexpr size_t kPairBytes = 4 * kPanel, kRawBytes = 8 * kPairBytes, kBf12Bytes = 6 * kPairBytes;

// Eight weights from `k` on. The padding gets `rest`: it only ever meets inputs of zero.
Eight load(const std::byte* row, int k, int columns, int16_t rest) {
  Eight weights = rest + Eight{};
  if (row && k + 8 <= columns)
    std::memcpy(&weights, row + 2 * k, sizeof weights);
  else if (row && k < columns)
    std::memcpy(&weights, row + 2 * k, 2 * (columns - k));
  return weights;
}

bool any(Eight mask) {
  const Four words = bits_as<Four>(mask);
  return words[0] | words[1] | words[2] | words[3];
}

// Returns the exponent that is to become 1's, in place, and marks the blocks that do not fit.
int16_t survey(const std::byte* row, const Matrix& matrix, uint8_t* raw) {
  Eight peaks{}, subnormals{};
  for (int k = 0; k < matrix.columns; k += 8) {
    const Eight sizes = load(row, k, matrix.columns, 0) & 0x7FFF;
    peaks = sizes > peaks ? sizes : peaks;
    subnormals |= (sizes != 0) & (sizes < 0x80);
  }
  int top = 0;
  for (int i = 0; i < 8; ++i) top = std::max(top, peaks[i] & kExponentBits);
  // Only scaling up is sure to be exact, and only by so little that no sum can overflow.
  if (top > kOne || top < kOne - (32 << 7) || any(subnormals)) top = kOne;
  const auto high = static_cast<int16_t>(top), low = static_cast<int16_t>(top - (kOne - kLowest));
  for (int k = 0; k < matrix.columns; k += kBlock) {
    const Eight a = load(row, k, matrix.columns, high) & kExponentBits;
    const Eight b = load(row, k + 8, matrix.columns, high) & kExponentBits;
    raw[k / kBlock] |= any((a < low) | (a > high) | (b < low) | (b > high));
  }
  return high;
}

// Four rows' next four pairs, as pairs[pair][row].
void load_pairs(const std::byte* const* rows, const int16_t* tops, int k, int columns,
                Four (&pairs)[4]) {
  Four by_row[4];
  for (int r = 0; r < 4; ++r) {
    const Eight weights = load(rows[r], k, columns, tops[r]);
    const auto shift = static_cast<int16_t>(kOne - tops[r]);
    by_row[r] = bits_as<Four>(weights + (((weights & 0x7FFF) != 0) & shift));
  }
  for (int p = 0; p < 4; ++p)
    pairs[p] = Four{by_row[0][p], by_row[1][p], by_row[2][p], by_row[3][p]};
}

void encode(const std::byte* const* rows, const int16_t* tops, int first, int columns, bool raw,
            std::byte* to) {
  const int words = raw ? 4 : 3;
  for (int lane = 0; lane < kPanel; lane += 4) {
    for (int half = 0; half < 2; ++half) {
      Four pairs[4];
      load_pairs(rows + lane, tops + lane, first + 8 * half, columns, pairs);
      if (!raw) {
        const Four last = pairs[3];
        pairs[0] = (pairs[0] & kBf12Kept) | (last << 11 & ~kBf12Kept);
        pairs[1] = (pairs[1] & kBf12Kept) | (last << 7 & ~kBf12Kept);
        pairs[2] = (pairs[2] & kBf12Kept) | (last << 3 & 0x38003800) | (last >> 1 & 0x40004000);
      }
      for (int i = 0; i < words; ++i)
        std::memcpy(to + (half * words + i) * kPairBytes + 4 * lane, &pairs[i], sizeof(Four));
    }
  }
}

}  // namespace

void pack_bf12(const std::vector<const std::byte*>& rows, Matrix& matrix, Arena& arena,
               Pool& pool) {
  const size_t blocks = matrix.depth / kBlock, panels = matrix.panels;
  auto* raw = arena.take<uint8_t>(panels * blocks);
  auto* starts = arena.take<size_t>(panels + 1);
  auto* factors = arena.take<float>(rows.size());
  std::vector<int16_t> tops(rows.size(), kOne);
  pool.run(matrix.panels, [&](int panel, int) {
    uint8_t* flags = raw + panel * blocks;
    for (int place = panel * kPanel; place < (panel + 1) * kPanel; ++place) {
      if (rows[place]) tops[place] = survey(rows[place], matrix, flags);
      factors[place] = to_float(static_cast<Bf16>(tops[place]));
    }
    starts[panel + 1] =
        blocks * kBf12Bytes + std::count(flags, flags + blocks, 1) * (kRawBytes - kBf12Bytes);
  });
  for (size_t panel = 0; panel < panels; ++panel) starts[panel + 1] += starts[panel];

  auto* data = arena.take<std::byte>(starts[panels]);
  pool.run(matrix.panels, [&](int panel, int) {
    std::byte* to = data + starts[panel];
    for (size_t block = 0; block < blocks; ++block) {
      const bool wide = raw[panel * blocks + block];
      encode(&rows[panel * kPanel], &tops[panel * kPanel], static_cast<int>(block) * kBlock,
             matrix.columns, wide, to);
      to += wide ? kRawBytes : kBf12Bytes;
    }
  });
  matrix.data = data;
  matrix.panel_bytes = starts[panels] / panels;
  matrix.panel_starts = starts;
  matrix.raw_blocks = raw;
  matrix.factors = factors;
}

}  // namespace ferrule
