// A tile of rows times a panel of weights. One row goes through the same instructions, in the same
// order, whatever the height of its tile.
#pragma once

#include "readers.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

// Lines of memory to ask for while a tile is computed: `lines` with each block of inputs.
struct Ahead {
  const std::byte* at;
  int lines;
  bool inputs = false;  // they too come from beyond the second-level cache

  INLINE void fetch(int blocks = 1) {
    for (int i = 0; i < blocks * lines; ++i, at += 64) prefetch(at);
  }
};

using Sums = float (*)[kPanel];

// See BandTimesPanels::multiply_in_turns. Other formats are bound by their unpacking, and gain
// nothing from it.
template <class Reader>
constexpr bool kTakesTurns = std::is_same_v<Reader, Int8Reader>;
constexpr int kMostTurnRows = 3;

INLINE void add_sums(Sums to, Sums from, int rows) {
  for (int r = 0; r < rows; ++r) {
    for (int lane = 0; lane < kPanel; lane += kLanes)
      store(to[r] + lane, load(to[r] + lane) + load(from[r] + lane));
  }
}

// How the weights' scales get into the sums.
enum class Scaling {
  kGroups,    // at the end of each group, if there are any
  kPeriods,   // with each period of inputs, which is a group
  kPowers,    // likewise, for Matrix::power_scales
  kMinimums,  // likewise, and each group has a minimum too
};

INLINE Scaling scaling_of(const Matrix& weight) {
  if (weight.power_scales) return Scaling::kPowers;
  if (weight.has_mins) return Scaling::kMinimums;
  const bool by_period = weight.format == Format::kPlanes || weight.group == kSpan;
  return by_period ? Scaling::kPeriods : Scaling::kGroups;
}

// The inputs that a tile takes in one call: whole groups, or a piece of a row's only group.
struct Slice {
  int depth, group, period;
  bool adds;  // to the sums of the slices before it
  Scaling scaling;
  Sums resumed = nullptr;  // if this is a later turn of a slice: its sums so far
};

// Returns body.operator()<kPeriod, kScaling>(), which is compiled only for what the reader can
// meet.
template <class Reader, class Body>
INLINE auto with_scaling(const Slice& slice, const Body& body) {
  const auto by_period = [&]<Scaling kScaling>() INLINE_LAMBDA {
    return slice.period == kSpan ? body.template operator()<kSpan, kScaling>()
                                 : body.template operator()<kBlock, kScaling>();
  };
  if constexpr (!kIsInteger<Reader>) {
    return body.template operator()<kSpan, Scaling::kGroups>();
  } else if constexpr (requires(Reader reader) { reader.minimum(0); }) {
    return slice.scaling == Scaling::kMinimums ? by_period.template operator()<Scaling::kMinimums>()
                                               : by_period.template operator()<Scaling::kPeriods>();
  } else {
    if constexpr (Reader::kSmall) {
      if (slice.scaling == Scaling::kPowers)
        return body.template operator()<kSpan, Scaling::kPowers>();
    }
    return slice.scaling == Scaling::kPeriods ? body.template operator()<kSpan, Scaling::kPeriods>()
                                              : by_period.template operator()<Scaling::kGroups>();
  }
}

// An initializer would become a call to memset.
template <int R, int V>
INLINE void clear(Vec (&sums)[R][V]) {
  UNROLLED (r, R) {
    UNROLLED (v, V) sums[r][v] = Vec{};
  }
}

// Where the sums do not fit beside what is being added up, they wait in memory. Left alone, the
// compiler spills what the inner loop needs.
template <int kSets, int R, int V>
INLINE void make_room(Vec (&sums)[R][V]) {
  if constexpr (kSets * R * V > kTileRows * kTileVecs) __asm__("" : "+m"(sums));
}

// Hands use(v, dots) each row's exact dot product of one period of inputs, as kRounder + dot.
template <int kPeriod, int R, int V, class Reader, class Use>
INLINE void dot_period(Reader& reader, int lane, const typename Reader::Span* spans, int half,
                       Ahead& ahead, const Use& use) {
  constexpr bool kPaired = Reader::kPaired;
  constexpr int kHeight = kPaired ? round_up(R, 2) : R;  // an odd row pairs with itself
  Ints dots[kHeight][V];
  const auto pair_rows = [&]() INLINE_LAMBDA {
    if constexpr (kPaired) {
      UNROLLED (pair, kHeight / 2) {
        UNROLLED (v, V) pair_sums(dots[2 * pair][v], dots[2 * pair + 1][v]);
      }
    }
  };
  UNROLLED (r, kHeight) {
    UNROLLED (v, V) dots[r][v] = spans[lesser(r, R - 1)].starts[half] + Ints{};
  }
  pair_rows();
  UNROLLED (block, kPeriod / kBlock) {
    const int8_t* inputs = spans->values + (half + block) * kBlock;
    const auto four = [&](int r, int i)
                          INLINE_LAMBDA { return splat_four(inputs + r * sizeof *spans + i); };
    Words last[V] = {};
    reader.template block<V>(lane, [&](int i, const Words(&w)[V]) INLINE_LAMBDA {
      UNROLLED (r, kHeight) {
        UNROLLED (v, V) {
          Ints& dot = dots[r][v];
          if constexpr (kPaired) {
            const int8_t* first = inputs + r / 2 * 2 * sizeof *spans + i / 8 * 8;
            const int8_t* second = (r | 1) < R ? first + sizeof *spans : first;
            if (i % 8) dot = dot_byte_matrices(dot, r % 2 ? w[v] : last[v], first, second);
          } else if constexpr (Reader::kSmall && kPairsSmallBytes) {
            if (i % 8) dot = dot_small_bytes(dot, last[v], four(r, i - 4), w[v], four(r, i));
          } else {
            dot = dot_inputs(dot, w[v], spans[r], (half + block) * kBlock + i);
          }
        }
      }
      UNROLLED (v, V) last[v] = w[v];
    });
  }
  pair_rows();
  UNROLLED (v, V) {
    Vec column[R];
    UNROLLED (r, R) column[r] = bits_as<Vec>(dots[r][v]);
    use(v, column);
  }
  ahead.fetch(kPeriod / kBlock);
  if (R >= 3 && ahead.inputs) {
    constexpr int kLines = ceil_div(R * sizeof *spans, 64);
    const auto* const later = reinterpret_cast<const std::byte*>(spans + 4 * R);
    UNROLLED (line, kLines) __builtin_prefetch(later + 64 * line);
  }
}

// (biased - kRounder) * scale. The scale has at most 18 bits, so its product with kRounder is
// exact.
INLINE Vec scale_dot(Vec biased, Vec scale) {
  return kFusesMultiplyAdd ? fma(biased, scale, scale * -kRounder) : (biased - kRounder) * scale;
}

// Adds the dot product of a period that is also a group: two float operations, or three.
template <Scaling kScaling, class Reader>
INLINE Vec add_dot(Vec sum, Vec dot, Vec scale, const Reader& reader, int lane,
                   const typename Reader::Span& x, int half) {
  const Vec own = splat(x.scales[half]);
  // On AMD's cores a subtraction leaves the multipliers to the dot products.
  if constexpr (kScaling == Scaling::kPowers) return fma(dot - own, scale, sum);
  if constexpr (kScaling == Scaling::kMinimums)
    sum = fma(reader.minimum(lane), splat(x.sums[half]), sum);
  return fma(scale_dot(dot, scale), own, sum);
}

template <int kPeriod, Scaling kScaling, class Reader, int R, int V>
INLINE void add_spans(Reader& reader, int lane, const typename Reader::Span* x, int depth,
                      Ahead& ahead, Vec (&sums)[R][V]) {
  for (const auto* const end = x + depth / kSpan * R;; reader.group()) {
    UNROLLED (half, kSpan / kPeriod) {
      if (half) reader.group();
      make_room<2>(sums);
      dot_period<kPeriod, R, V>(
          reader, lane, x, half, ahead, [&](int v, const Vec(&dots)[R]) INLINE_LAMBDA {
            // Read once: the compiler would convert it again after each store of a sum.
            const int at = lane + v * kLanes;
            const Vec scale = reader.scale(at);
            UNROLLED (r, R)
              sums[r][v] = add_dot<kScaling>(sums[r][v], dots[r], scale, reader, at, x[r], half);
          });
    }
    if ((x += R) == end) break;
  }
}

template <int kPeriod, class Reader, int R, int V>
INLINE void add_periods(Reader& reader, int lane, const typename Reader::Span* x, unsigned begin,
                        unsigned end, Ahead& ahead, Vec (&sums)[R][V]) {
  unsigned k = begin;
  do {
    const auto* spans = x + k / kSpan * R;
    const int half = kPeriod < kSpan && k % kSpan;
    make_room<2>(sums);
    dot_period<kPeriod, R, V>(
        reader, lane, spans, half, ahead, [&](int v, const Vec(&dots)[R]) INLINE_LAMBDA {
          UNROLLED (r, R)
            sums[r][v] = fma(dots[r] - kRounder, splat(spans[r].scales[half]), sums[r][v]);
        });
  } while ((k += kPeriod) < end);
}

template <class Reader, int R, int V>
INLINE void add_floats(Reader& reader, int lane, const typename Reader::Span* x, unsigned begin,
                       unsigned end, Ahead& ahead, Vec (&sums)[R][V]) {
  for (unsigned k = begin; k < end; k += kBlock) {
    const auto* inputs = x[k / kSpan * R].values + k % kSpan;
    ahead.fetch();
    reader.template block<V>(
        lane, [&](int i, const auto& w) INLINE_LAMBDA { accumulate(sums, inputs + i, kSpan, w); });
  }
}

// The weights' scale waits for the end of each group.
template <int kPeriod, class Reader, int R, int V>
INLINE void add_groups(Reader& reader, int lane, const typename Reader::Span* x, unsigned depth,
                       unsigned group, Ahead& ahead, Vec (&sums)[R][V]) {
  for (unsigned k = 0; k < depth; k += group) {
    Vec part[R][V];
    clear(part);
    if (k) reader.group();
    make_room<2 + kIsInteger<Reader>>(sums);
    if constexpr (kIsInteger<Reader>)
      add_periods<kPeriod>(reader, lane, x, k, lesser(depth, k + group), ahead, part);
    else
      add_floats(reader, lane, x, k, lesser(depth, k + group), ahead, part);
    UNROLLED (v, V) {
      const Vec scale = reader.scale(lane + v * kLanes);
      UNROLLED (r, R) sums[r][v] = fma(part[r][v], scale, sums[r][v]);
    }
  }
}

// out[r][lane...] = the tile's row r times the panel's rows from `lane` on. Returns where the
// reader's slice ends.
template <class Reader, int R, int V, int kPeriod, Scaling kScaling>
[[gnu::noinline]] const std::byte* tile_product(const Reader& start, const Slice& slice, int lane,
                                                const typename Reader::Span* x, Ahead& shared_ahead,
                                                Sums out) {
  if constexpr (V * kLanes == kPanel) lane = 0;
  Reader reader = start;
  Ahead ahead = shared_ahead;
  Vec sums[R][V];
  clear(sums);
  if (kTakesTurns<Reader> && R <= kMostTurnRows && slice.resumed) {
    UNROLLED (r, R) {
      UNROLLED (v, V) sums[r][v] = load(slice.resumed[r] + lane + v * kLanes);
    }
  }
  if constexpr (!kIsScaled<Reader>)
    add_floats(reader, lane, x, 0, slice.depth, ahead, sums);
  else if constexpr (kScaling != Scaling::kGroups)
    add_spans<kPeriod, kScaling>(reader, lane, x, slice.depth, ahead, sums);
  else
    add_groups<kPeriod>(reader, lane, x, slice.depth, slice.group, ahead, sums);
  if (slice.adds) {
    UNROLLED (r, R) {
      UNROLLED (v, V) sums[r][v] += load(out[r] + lane + v * kLanes);
    }
  }
  UNROLLED (r, R) {
    UNROLLED (v, V) store(out[r] + lane + v * kLanes, sums[r][v]);
  }
  shared_ahead = ahead;
  return reader.at;
}

// Writes the reader's slice in its Plain form, and returns where the slice ends.
template <class Reader>
[[gnu::noinline]] const std::byte* expand(const Reader& start, const Slice& slice, std::byte* to) {
  constexpr bool kToFloats = kExpandsToFloats && !kIsInteger<Reader>;
  Reader reader = start;
  for (int k = 0, next_group = 0, depth = slice.depth, group = slice.group; k < depth;
       k += kBlock) {
    if constexpr (kIsScaled<Reader>) {
      if (k == next_group) {
        if (k) reader.group();
        UNROLLED (v, kPanel / kLanes) store(to + v * sizeof(Vec), reader.scale(v * kLanes));
        to += kPanel * sizeof(float);
        next_group += group;
      }
    }
    reader.template block<kPanel / kLanes>(0, [&](int i, const auto& words) INLINE_LAMBDA {
      UNROLLED (v, kPanel / kLanes) {
        Words word = kToFloats ? words[v] << 16 : words[v];
        if constexpr (kHasByteMatrices && kIsInteger<Reader>) {
          if (i % 8) {
            std::byte* const before = to - sizeof words + v * sizeof(Words);
            Words last = load<Words>(before);
            pair_weights(last, word);
            store(before, last);
          }
        }
        store(to + v * sizeof(Words), word);
        if (kToFloats) store(to + sizeof words + v * sizeof(Words), words[v] & 0xFFFF0000);
      }
      to += sizeof words << kToFloats;
    });
  }
  return reader.at;
}

// Multiplies tiles in vector registers.
template <class Reader>
struct VectorUnit {
  // With 32 registers, an integer tile keeps its float sums in them too. With 16 it does not, and
  // without VNNI it needs some of them for each product.
  // Inputs with signs take two broadcasts, which a whole panel's width shares best.
  static constexpr bool kWide = kLanes == 8 && kHasSigns<typename Reader::Span>;
  static constexpr int kIntegerRows = kLanes == 16 || kInt8Offset ? 6 : kWide ? 3 : 4;
  static constexpr int kRows = kIsInteger<Reader> ? kIntegerRows : kTileRows;
  // Inputs whose weights, once expanded, fit the first-level cache. Bf12Reader is a Bf16Reader, and
  // must sum as it does.
  static constexpr bool kHasPairs =
      std::is_base_of_v<Bf16Reader, Reader> || std::is_same_v<Reader, E4m3Reader>;
  static constexpr int kSlice = kIsPlanar<Reader>                                            ? 512
                                : kHasPairs && kExpandsToFloats                              ? 128
                                : kIsInteger<Reader> && (kLanes == 16 || Reader::kBits == 8) ? 1024
                                                                                             : 512;

  static constexpr int vecs(int height) {
    return kWide ? kPanel / kLanes : tile_vecs(height, kPanel / kLanes);
  }
  static constexpr int passes(int rows) { return kPanel / kLanes / vecs(tile_height(rows)); }

  template <class Source>
  INLINE const std::byte* multiply(const Source& reader, const Slice& slice,
                                   const typename Reader::Span* x, int rows, Ahead& ahead,
                                   Sums out) const {
    const std::byte* end = nullptr;
    with_height<kRows>(rows, [&]<int R>() INLINE_LAMBDA {
      constexpr int V = vecs(R);
      const auto kernel = with_scaling<Source>(slice, []<int kPeriod, Scaling kScaling>() {
        return &tile_product<Source, R, V, kPeriod, kScaling>;
      });
      for (int lane = 0; lane < kPanel; lane += V * kLanes)
        end = kernel(reader, slice, lane, x, ahead, out);
    });
    return end;
  }
};

// amx.h takes some readers for itself.
template <class Reader>
struct UnitFor {
  using Type = VectorUnit<Reader>;
};
template <class Reader>
using Unit = typename UnitFor<Reader>::Type;

}  // namespace ferrule::FERRULE_ISA
