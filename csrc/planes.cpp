#include "planes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "numbers.h"
#include "require.h"

namespace ferrule {

// The fields are those of ferrule.weights.blocks.BlockType, which describes them.
struct BlockType {
  struct Field {
    unsigned at = 0, bits = 0, run = 1;
  };
  const char* name;
  int size, bytes, group, zero, scale_at, min_at;
  Field codes, high_codes = {}, scales = {}, high_scales = {};
  int scale_zero = 0;
};

namespace {

using Field = BlockType::Field;

constexpr BlockType kTypes[] = {
    {"Q8_0", 32, 34, 32, 0, 0, 0, {2, 8, 32}},
    {"Q4_0", 32, 18, 32, 8, 0, 0, {2, 4, 16}},
    {"Q4_1", 32, 20, 32, 0, 0, 2, {4, 4, 16}},
    {"Q5_0", 32, 22, 32, 16, 0, 0, {6, 4, 16}, {2, 1, 1}},
    {"Q5_1", 32, 24, 32, 0, 0, 2, {8, 4, 16}, {4, 1, 1}},
    {"Q2_K", 256, 84, 16, 0, 80, 82, {16, 2, 32}, {}, {0, 4, 16}},
    {"Q3_K", 256, 110, 16, 4, 108, 0, {32, 2, 32}, {0, 1, 32}, {96, 4, 8}, {104, 2, 4}, 32},
    {"Q4_K", 256, 144, 32, 0, 0, 2, {16, 4, 32}, {}, {4, 6, 4}},
    {"Q5_K", 256, 176, 32, 0, 0, 2, {48, 4, 32}, {16, 1, 32}, {4, 6, 4}},
    {"Q6_K", 256, 210, 16, 32, 208, 0, {0, 4, 64}, {128, 2, 32}, {192, 8, 16}},
};

constexpr Planes planes_of(const BlockType& type) {
  const auto scales = !type.scales.bits                      ? Planes::kFloats
                      : type.min_at && type.scales.bits == 4 ? Planes::kNibbles
                                                             : Planes::kBytes;
  const int bits = type.codes.bits + type.high_codes.bits, numbers = type.min_at ? 2 : 1;
  const int group_bytes = scales == Planes::kFloats  ? 2 * numbers
                          : scales == Planes::kBytes ? numbers
                                                     : 1;
  const int header = kHalfPanel * group_bytes * (kSpan / type.group);
  return {scales,
          type.min_at != 0,
          static_cast<uint8_t>(bits),
          static_cast<uint8_t>(type.zero),
          static_cast<uint8_t>(type.group),
          static_cast<uint8_t>(header),
          static_cast<uint16_t>(header + kHalfPanel * kSpan * bits / 8)};
}

template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Entries i and on of a field, one in each byte of the result.
template <Field kField, class T>
T entries(const uint8_t* block, unsigned i) {
  if constexpr (kField.bits == 0) {
    return 0;
  } else if constexpr (kField.run == 1) {
    return (block[kField.at + i / 8] >> i % 8 & 15) * 0x204081u & 0x01010101;
  } else {
    constexpr unsigned kInByte = 8 / kField.bits, kRun = kField.run;
    constexpr auto kMask = static_cast<T>(0x01010101u * ((1u << kField.bits) - 1));
    const T bytes = read<T>(block + kField.at + i / (kRun * kInByte) * kRun + i % kRun);
    return bytes >> i / kRun % kInByte * kField.bits & kMask;
  }
}

// A block's integer scales, and then its minimums.
template <int kType>
uint8_t integer_scale(const uint8_t* block, unsigned i) {
  constexpr BlockType kOwn = kTypes[kType];
  if constexpr (kOwn.scales.bits == 6) {
    const uint8_t* const bytes = block + kOwn.scales.at + i % 4;
    const uint8_t first = bytes[i / 8 * 4];
    return i % 8 < 4 ? first & 63 : (bytes[8] >> i / 8 * 4 & 15) | first >> 6 << 4;
  } else {
    return (entries<kOwn.scales, uint8_t>(block, i) | entries<kOwn.high_scales, uint8_t>(block, i)
                                                          << 4) -
           kOwn.scale_zero;
  }
}

// Writes a lane's words of one plane, from the span that starts at input i of the block.
template <Field kField>
void lay_plane(const uint8_t* block, unsigned i, uint8_t* to) {
  if constexpr (kField.bits > 0) {
    uint32_t words[kField.bits] = {};
#pragma GCC unroll 8
    for (unsigned four = 0; four < kSpan / 4; ++four) {
      words[four % kField.bits] |= entries<kField, uint32_t>(block, i + 4 * four)
                                   << four / kField.bits * kField.bits;
    }
    for (unsigned w = 0; w < kField.bits; ++w) write(to + 4 * kHalfPanel * w, words[w]);
  }
}

// Writes a half panel's record of one span and, if `factors` is not null, its block's factors.
// `column` counts from the start of the rows.
template <int kType>
void lay_span(const BlockRow* rows, unsigned column, uint8_t* to, uint8_t* factors) {
  constexpr BlockType kOwn = kTypes[kType];
  constexpr Planes kPlanes = planes_of(kOwn);
  constexpr unsigned kGroups = kSpan / kOwn.group;
  const unsigned i = column % kOwn.size / kSpan * kSpan;
  for (int lane = 0; lane < kHalfPanel && rows[lane].data; ++lane) {
    const auto* const block =
        reinterpret_cast<const uint8_t*>(rows[lane].data) + column / kOwn.size * kOwn.bytes;
    __builtin_prefetch(block + 256);  // The hardware cannot follow 32 streams.
    const auto scale = read<uint16_t>(block + kOwn.scale_at);
    const auto minimum = read<uint16_t>(block + kOwn.min_at);
    if constexpr (kPlanes.scales == Planes::kFloats) {
      write(to + 2 * lane, scale);
      if (kPlanes.has_mins) write(to + 2 * (kHalfPanel + lane), minimum);
    } else {
      if (factors) write(factors + 2 * lane, scale);
      // K-quants subtract their minimums, and the kernels add them.
      if (factors && kPlanes.has_mins)
        write<uint16_t>(factors + 2 * (kPanel + lane), minimum ^ 0x8000);
      for (unsigned g = 0; g < kGroups; ++g) {
        const unsigned group = i / kOwn.group + g;
        uint8_t* const own = to + g * (kPlanes.header_bytes / kGroups) + lane;
        *own = integer_scale<kType>(block, group);
        if constexpr (kPlanes.has_mins) {
          const uint8_t least = integer_scale<kType>(block, kOwn.size / kOwn.group + group);
          if (kPlanes.scales == Planes::kNibbles)
            *own |= least << 4;
          else
            own[kHalfPanel] = least;
        }
      }
    }
    uint8_t* const codes = to + kPlanes.header_bytes + 4 * lane;
    lay_plane<kOwn.codes>(block, i, codes);
    lay_plane<kOwn.high_codes>(block, i, codes + 4 * kHalfPanel * kOwn.codes.bits);
  }
}

constexpr auto kLaySpan = []<int... kType>(std::integer_sequence<int, kType...>) {
  return std::array{lay_span<kType>...};
}(std::make_integer_sequence<int, std::size(kTypes)>());

}  // namespace

const BlockType& block_type(const std::string& name) {
  const auto found = std::find_if(std::begin(kTypes), std::end(kTypes),
                                  [&](const BlockType& type) { return name == type.name; });
  require(found != std::end(kTypes), "there is no such type of block");
  return *found;
}

size_t block_row_bytes(const BlockType& type, int first_column, int columns) {
  return ceil_div<size_t>(first_column % type.size + columns, type.size) * type.bytes;
}

void pack_planes(const std::vector<BlockRow>& rows, int first_column, Matrix& matrix, Arena& arena,
                 Pool& pool) {
  const auto type_of = [&](int panel, int half) -> const BlockType& {
    const BlockRow* const first = &rows[panel * kPanel];
    return first[half * kHalfPanel].type ? *first[half * kHalfPanel].type : *first->type;
  };
  for (int row = 0; row < std::ssize(rows); ++row) {
    require(!rows[row].type || rows[row].type == rows[row / kHalfPanel * kHalfPanel].type,
            "a part of another type must start at a multiple of 16 rows");
  }
  const int spans = matrix.depth / kSpan;
  auto* const panels = arena.take<PlanePanel>(matrix.panels);
  matrix.group = kSpan;
  size_t bytes = 0;
  for (int p = 0; p < matrix.panels; ++p) {
    PlanePanel& panel = panels[p];
    panel.start = bytes;
    panel.skipped_spans = first_column / kSpan % kFactorSpans;
    for (int half = 0; half < 2; ++half) {
      const Planes own = panel.planes[half] = planes_of(type_of(p, half));
      if (own.scales != Planes::kFloats)
        panel.factor_bytes = greater<int>(panel.factor_bytes, 2 * kPanel << own.has_mins);
      matrix.group = lesser<int>(matrix.group, own.group);
      matrix.has_mins |= own.has_mins;
      matrix.has_bytes |= own.bits == 8;
    }
    bytes += panel.record_at(spans - 1) + panel.span_bytes();
  }
  auto* const data = arena.take<uint8_t>(bytes);
  pool.run(matrix.panels, [&](int p, int) {
    const PlanePanel& panel = panels[p];
    for (int span = 0; span < spans; ++span) {
      const bool starts_block = !span || (span + panel.skipped_spans) % kFactorSpans == 0;
      uint8_t* const factors = data + panel.start + panel.factors_at(span);
      for (int half = 0; half < 2; ++half) {
        const BlockType& type = type_of(p, half);
        kLaySpan[&type - kTypes](
            &rows[p * kPanel + half * kHalfPanel], first_column % type.size + span * kSpan,
            data + panel.start + panel.record_at(span) + half * panel.planes[0].bytes,
            starts_block ? factors + half * 2 * kHalfPanel : nullptr);
      }
    }
  });
  matrix.data = reinterpret_cast<const std::byte*>(data);
  matrix.panel_bytes = bytes / matrix.panels;
  matrix.plane_panels = panels;
}

}  // namespace ferrule
