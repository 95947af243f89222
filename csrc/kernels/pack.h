// Lays a panel's 32 rows side by side, in the layouts of matrix.h and bf12.h.
#pragma once

#include "ops.h"
#include "transpose.h"

namespace ferrule::FERRULE_ISA::packing {

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr size_t kLineBytes = 4 * kPanel;  // a word of each row
constexpr uint16_t kExponentBits = 0x7F80, kOne = 0x3F80, kBinades = 15 << 7;

[[gnu::noinline]] inline Shorts row_end(const std::byte* row, size_t at, size_t bytes,
                                        uint16_t rest) {
  Shorts v = rest + Shorts{};
  if (row && at < bytes) __builtin_memcpy(&v, row + at, bytes - at);
  return v;
}

// A row's next vector. The padding reads as `rest`.
INLINE Shorts read_row(const PanelRows& panel, int lane, size_t at, uint16_t rest = 0) {
  const std::byte* row = panel.rows[lane];
  if (row && at + sizeof(Shorts) <= panel.row_bytes) [[likely]]
    return load<Shorts>(row + at);
  return row_end(row, at, panel.row_bytes, rest);
}

// The hardware cannot follow 32 short streams, so each asks for its row of the next panel.
INLINE void prefetch_next_panel(const PanelRows& panel, int lane, size_t at) {
  const auto address = reinterpret_cast<uintptr_t>(panel.rows[lane]) + panel.ahead_bytes + at;
  prefetch(reinterpret_cast<const void*>(address));
}

// The order of the codes in a word.
template <Format kFormat>
INLINE Words arrange(Words w) {
  if constexpr (kFormat == Format::kE4m3) {
    return (w >> 16 & 0xFF) | (w & 0xFF) << 8 | (w >> 24) << 16 | (w >> 8 & 0xFF) << 24;
  } else if constexpr (kFormat == Format::kNibble) {
    const auto spread = [](Words four) INLINE_LAMBDA {
      four = (four | four << 8) & 0x00FF00FF;
      return (four | four << 4) & 0x0F0F0F0F;
    };
    return spread(w & 0xFFFF) | spread(w >> 16) << 4;
  } else {
    return w;
  }
}

template <Format kFormat>
void lay_words(const PanelRows& panel, size_t group_bytes, size_t header_bytes, std::byte* to) {
  size_t group_end = 0;
  for (size_t at = 0; at < panel.row_bytes; at += sizeof(Words)) {
    const int words = static_cast<int>(ceil_div(lesser(sizeof(Words), panel.row_bytes - at), 4));
    std::byte* lines[kLanes] = {};
    for (int i = 0; i < words; ++i, to += kLineBytes) {
      if (at + 4 * i == group_end) to += header_bytes, group_end += group_bytes;
      lines[i] = to;
    }
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Words w[kLanes];
      UNROLLED (r, kLanes) {
        prefetch_next_panel(panel, lane + r, at);
        w[r] = arrange<kFormat>(bits_as<Words>(read_row(panel, lane + r, at)));
      }
      transpose_words(w);
      UNROLLED (i, kLanes) {
        if (i >= words) break;
        if constexpr (kFormat == Format::kFp16) {
          std::byte* line = lines[i] + 2 * lane;
          store(line, __builtin_convertvector(w[i], NarrowHalves));
          store(line + kLineBytes / 2, __builtin_convertvector(w[i] >> 16, NarrowHalves));
        } else {
          store(lines[i] + 4 * lane, w[i]);
        }
      }
    }
  }
}

inline void lay_panel(Format format, const PanelRows& panel, size_t group_bytes,
                      size_t header_bytes, std::byte* to) {
  const auto lay = format == Format::kFp16     ? lay_words<Format::kFp16>
                   : format == Format::kE4m3   ? lay_words<Format::kE4m3>
                   : format == Format::kNibble ? lay_words<Format::kNibble>
                                               : lay_words<Format::kFp32>;
  lay(panel, group_bytes, header_bytes, to);
}

// The exponent that is to become 1's, in place.
INLINE uint16_t top_exponent(const PanelRows& panel, int lane) {
  Shorts most{}, least = ~Shorts{};
  for (size_t at = 0; at < panel.row_bytes; at += sizeof(Shorts)) {
    prefetch_next_panel(panel, lane, at);
    const Shorts sizes = read_row(panel, lane, at) & 0x7FFF, below = sizes - 1;  // 0 wraps round
    most = sizes > most ? sizes : most;
    least = below < least ? below : least;
  }
  const Words pairs = bits_as<Words>(most);
  const int top = greater(max_of(pairs >> 16), max_of(pairs & 0xFFFF)) & kExponentBits;
  const bool has_subnormals = max_of(bits_as<Words>(least < 0x7F));
  // Only scaling up is sure to be exact, and only by so little that no sum can overflow.
  return top > kOne || top < kOne - (32 << 7) || has_subnormals ? kOne : top;
}

inline void survey_bf12(const PanelRows& panel, uint16_t* tops, uint8_t* raw) {
  for (int lane = 0; lane < kPanel; ++lane)
    tops[lane] = panel.rows[lane] ? top_exponent(panel, lane) : kOne;
  for (size_t at = 0; at < panel.row_bytes; at += sizeof(Shorts)) {
    Shorts deepest{};
    for (int lane = 0; lane < kPanel; ++lane) {
      // An exponent above the top wraps round, and so counts as too deep.
      const Shorts depth = tops[lane] - (read_row(panel, lane, at, tops[lane]) & kExponentBits);
      deepest = depth > deepest ? depth : deepest;
    }
    const Words outside = bits_as<Words>(deepest > kBinades);
    UNROLLED (i, kLanes) raw[at / (2 * kBlock) + i / (kBlock / 2)] |= outside[i] & 0x10001 ? 1 : 0;
  }
}

// The padding becomes 1, which fits every block: it only ever meets inputs of zero.
inline void encode_bf12(const PanelRows& panel, const uint16_t* tops, const uint8_t* raw,
                        std::byte* to) {
  for (size_t at = 0; at < round_up(panel.row_bytes, 2 * kSpan); at += sizeof(Words)) {
    std::byte* const start = to;
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Words pairs[kLanes];
      UNROLLED (r, kLanes) {
        prefetch_next_panel(panel, lane + r, at);
        const uint16_t top = tops[lane + r], shift = kOne - top;
        const Shorts weights = read_row(panel, lane + r, at, top);
        pairs[r] = bits_as<Words>((weights & 0x7FFF) != 0 ? weights + shift : weights);
      }
      transpose_words(pairs);
      to = start;
      UNROLLED (quad, kLanes / 4) {
        const Words *p = pairs + 4 * quad, last = p[3];
        const auto put_line = [&](Words line) INLINE_LAMBDA {
          store(to + 4 * lane, line);
          to += kLineBytes;
        };
        if (raw[(at + 16 * quad) / (2 * kBlock)]) {
          UNROLLED (i, 4) put_line(p[i]);
        } else {
          put_line((p[0] & kBf12Kept) | (last << 11 & ~kBf12Kept));
          put_line((p[1] & kBf12Kept) | (last << 7 & ~kBf12Kept));
          put_line((p[2] & kBf12Kept) | (last << 3 & 0x38003800) | (last >> 1 & 0x40004000));
        }
      }
    }
  }
}

}  // namespace ferrule::FERRULE_ISA::packing
