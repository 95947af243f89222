// A reader for each weight format. It walks one panel, a block of inputs at a time, and hands
// V vectors of weights to `use(input, weights)`. `lane` is the first of the panel's rows to read.
// A quantized format's reader is told of each new group first.
#pragma once

#include <type_traits>

#include "inputs.h"
#include "matrix.h"
#include "planes.h"

namespace ferrule::FERRULE_ISA {

template <class Reader>
constexpr bool kIsInteger = requires { Reader::kSmall; };
template <class Reader>
constexpr bool kIsScaled = requires(Reader reader) { reader.group(); };
template <class Reader>
constexpr bool kIsPlanar = std::is_base_of_v<PlaneCursor, Reader>;

struct Cursor {
  const std::byte* at;

  INLINE explicit Cursor(const std::byte* expanded) : at(expanded) {}
  INLINE Cursor(const Matrix& matrix, int panel) : at(matrix.data + panel * matrix.panel_bytes) {}

  // One word from each of V vectors of rows.
  template <int V>
  INLINE void next_words(int lane, Words (&w)[V]) {
    UNROLLED (v, V) w[v] = load<Words>(at + 4 * (lane + v * kLanes));
    at += 4 * kPanel;
  }
};

template <class Scale>
struct GroupCursor : Cursor {
  using Cursor::Cursor;
  const Scale* scales = nullptr;

  INLINE void group() {
    scales = reinterpret_cast<const Scale*>(at);
    at += sizeof(Scale) * kPanel;
  }
  INLINE Vec scale(int lane) const { return widen(scales + lane); }
};

template <class Base>
struct PairReader : Base {
  static constexpr int kBits = 16;
  using Span = FloatSpan<Operand>;
  using Base::Base;

  template <int V, class Use>
  INLINE void block(int lane, const Use& use) {
    for (int k = 0; k < kBlock; k += 2) {
      Words w[V];
      this->next_words(lane, w);
      use(k, w);
    }
  }
};

using Bf16Reader = PairReader<Cursor>;

template <class Element, class Base = Cursor>
struct FloatReader : Base {
  static constexpr int kBits = 8 * sizeof(Element);
  using Span = FloatSpan<float>;
  using Base::Base, Base::at;

  template <int V, class Use>
  INLINE void block(int lane, const Use& use) {
#pragma GCC unroll 4  // AVX2's step is so short that counting would be a fifth of its instructions
    for (int k = 0; k < kBlock; ++k, at += sizeof(Element) * kPanel) {
      Vec w[V];
      UNROLLED (v, V) w[v] = widen(reinterpret_cast<const Element*>(at) + lane + v * kLanes);
      use(k, w);
    }
  }
};

// With 16 registers, a full tile has none left to split pairs in. So they are expanded to floats.
constexpr bool kExpandsToFloats = kLanes == 8;
template <class Base>
using Expanded = std::conditional_t<kExpandsToFloats, FloatReader<float, Base>, PairReader<Base>>;

// A reader that works to make its weights names a Plain one. From kPlainRows rows on, it pays to
// expand each slice once and let that one read it for every tile.
struct Bf12Reader : Bf16Reader {
  using Plain = Expanded<Cursor>;
  static constexpr int kPlainRows = kExpandsToFloats ? 5 : 4 * kTileRows;
  const uint8_t* raw;

  INLINE Bf12Reader(const Matrix& matrix, int panel)
      : Bf16Reader(matrix, 0),
        raw(matrix.raw_blocks + static_cast<size_t>(panel) * (matrix.depth / kBlock)) {
    at += matrix.panel_starts[panel];
    prefetch(raw + 128);
  }

  INLINE void skip_blocks(int count) {
    int whole = 0;
    for (int i = 0; i < count; ++i) whole += raw[i] != 0;
    at += (3 * count + whole) * (kBlock * kPanel / 2);
    raw += count;
  }

  template <int V, class Use>
  INLINE void block(int lane, const Use& use) {
    if (__builtin_expect(*raw++, 0)) return Bf16Reader::block<V>(lane, use);
    for (int k = 0; k < kBlock; k += 8) {
      Words last[V];
      UNROLLED (i, 3) {
        Words w[V];
        next_words(lane, w);
        UNROLLED (v, V) {
          if (i == 0) last[v] = (w[v] >> 11 & 0x000F000F) | kBf12Implied;
          if (i == 1) last[v] |= w[v] >> 7 & 0x00F000F0;
          if (i == 2) last[v] |= (w[v] >> 3 & 0x07000700) | (w[v] << 1 & 0x80008000);
          w[v] = (w[v] & kBf12Kept) | kBf12Implied;
        }
        use(k + 2 * i, w);
      }
      use(k + 6, last);
    }
  }
};

struct E4m3Reader : GroupCursor<float> {
  using Plain = Expanded<GroupCursor<float>>;
  static constexpr int kPlainRows = kTileRows, kBits = 8;
  using Span = FloatSpan<Operand>;
  using GroupCursor::GroupCursor;

  template <int V, class Use>
  INLINE void block(int lane, const Use& use) {
    for (int k = 0; k < kBlock; k += 4) {
      Words first[V], second[V];
      next_words(lane, first);
      UNROLLED (v, V) expand_e4m3(first[v], first[v], second[v]);
      use(k, first);
      use(k + 2, second);
    }
  }
};

// Bytes as they are stored or, with float scales, as they are expanded: with their offset, and
// paired for dot_byte_matrices if the CPU has it.
template <class Scale, int kOffset, bool kHasOffset = sizeof(Scale) == sizeof(float)>
struct ByteReader : GroupCursor<Scale> {
  static constexpr bool kExpanded = sizeof(Scale) == sizeof(float);
  static constexpr bool kSmall = kOffset == kNibbleOffset, kPaired = kExpanded && kHasByteMatrices;
  static constexpr int kBits = 8;
  using Span = IntSpan<kOffset>;
  using GroupCursor<Scale>::GroupCursor;

  template <int V, class Use>
  INLINE void block(int lane, const Use& use) {
    UNROLLED (i, kBlock / 4) {
      Words w[V];
      this->next_words(lane, w);
      UNROLLED (v, V) w[v] ^= kHasOffset ? 0 : kOffset * 0x01010101u;
      use(4 * i, w);
    }
  }
};

struct PairedInt8Reader : ByteReader<Fp16, kInt8Offset> {
  using Plain = ByteReader<float, kInt8Offset>;
  static constexpr int kPlainRows = 13;
  using ByteReader::ByteReader;
};
using Int8Reader =
    std::conditional_t<kHasByteMatrices, PairedInt8Reader, ByteReader<Fp16, kInt8Offset>>;

template <bool kZeros>
struct NibbleReader : GroupCursor<Fp16> {
  static constexpr bool kSmall = true, kPaired = false;
  static constexpr int kPlainRows = kLanes == 16 ? 49 : 13, kBits = 4;
  using Plain = ByteReader<float, kNibbleOffset>;
  using Span = IntSpan<kNibbleOffset>;
  Bytes table;

  INLINE NibbleReader(const Matrix& matrix, int panel)
      : GroupCursor(matrix, panel), table(load_table(matrix.table)) {}

  INLINE void group() {
    GroupCursor::group();
    if constexpr (kZeros) at += 2 * kPanel;
  }

  template <int V, class Use>
  INLINE void block(int lane, const Use& use) {
    Bytes zeros[V] = {};
    if constexpr (kZeros) {
      UNROLLED (v, V) {
        const auto points = load<NarrowHalves>(scales + kPanel + lane + v * kLanes);
        zeros[v] = bits_as<Bytes>(__builtin_convertvector(points, Words) * 0x01010101u);
      }
    }
    UNROLLED (i, kBlock / 8) {
      Words both[V], w[V];
      next_words(lane, both);
      UNROLLED (half, 2) {
        UNROLLED (v, V) {
          const Bytes nibbles = bits_as<Bytes>(both[v] >> 4 * half & 0x0F0F0F0F);
          w[v] = bits_as<Words>(look_up(table, nibbles) - zeros[v]);
        }
        use(8 * i + 4 * half, w);
      }
    }
  }
};

// AMX tiles multiply the expanded bytes in place, as signed ones.
#if defined(FERRULE_TILES)
constexpr bool kExpandsWithOffset = false;
#else
constexpr bool kExpandsWithOffset = true;
#endif

// Expanded planes. Each period has its rows' scales, room for their minimums, and its bytes.
template <int kOffset>
struct PeriodReader : ByteReader<float, kOffset, kExpandsWithOffset> {
  using Span = SummedSpan<kOffset>;
  using ByteReader<float, kOffset, kExpandsWithOffset>::ByteReader;

  INLINE void group() {
    GroupCursor<float>::group();
    this->at += kPanel * sizeof(float);
  }
  INLINE Vec minimum(int lane) const { return load(this->scales + kPanel + lane); }
};

template <int kOffset>
struct PlaneReader : PlaneCursor {
  using Plain = PeriodReader<kOffset>;
  using Span = SummedSpan<kOffset>;
  static constexpr bool kSmall = Plain::kSmall;
  static constexpr int kBits = 8;
  using PlaneCursor::PlaneCursor;
};

// A reader at input k of a panel. It has been told of the group that k is in.
template <class Reader>
INLINE Reader reader_at(const Matrix& matrix, int panel, int k) {
  constexpr size_t kInputBytes = Reader::kBits * kPanel / 8;
  Reader reader(matrix, panel);
  if constexpr (kIsScaled<Reader>) {
    const std::byte* const start = reader.at;
    reader.group();
    const size_t group_bytes = reader.at - start + matrix.group * kInputBytes;
    reader.at = start + k / matrix.group * group_bytes;
    reader.group();
    reader.at += k % matrix.group * kInputBytes;
  } else if constexpr (requires { reader.skip_blocks(0); }) {
    reader.skip_blocks(k / kBlock);
  } else {
    reader.at += k * kInputBytes;
  }
  return reader;
}

// Calls body.operator()<Reader>() with the matrix's reader.
template <class Body>
INLINE void with_reader(const Matrix& matrix, const Body& body) {
  switch (matrix.format) {
    case Format::kBf16:
      return body.template operator()<Bf16Reader>();
    case Format::kBf12:
      return body.template operator()<Bf12Reader>();
    case Format::kFp16:
      return body.template operator()<FloatReader<Fp16>>();
    case Format::kFp32:
      return body.template operator()<FloatReader<float>>();
    case Format::kE4m3:
      return body.template operator()<E4m3Reader>();
    case Format::kInt8:
      return body.template operator()<Int8Reader>();
    case Format::kNibble:
      if (matrix.has_zeros) return body.template operator()<NibbleReader<true>>();
      return body.template operator()<NibbleReader<false>>();
    case Format::kPlanes:
      if constexpr (kPairsSmallBytes) {
        if (!matrix.has_bytes) return body.template operator()<PlaneReader<kNibbleOffset>>();
      }
      return body.template operator()<PlaneReader<kInt8Offset>>();
  }
}

}  // namespace ferrule::FERRULE_ISA
