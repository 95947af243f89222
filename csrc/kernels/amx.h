// Multiplies 32 rows by a panel in AMX tiles: 0 to 3 hold sums, 4 and 5 inputs, 6 and 7 weights.
//
// A tile of inputs always has 16 rows. Those past the last real one read whatever follows it, and
// their results are dropped.
#pragma once

#include "panel.h"
#include FERRULE_TILES  // tiles.h, or the tests' model of it

namespace ferrule::FERRULE_ISA {

template <class Reader>
class MatrixUnit {
 public:
  static constexpr int kRows = 32;
  static constexpr int kSlice = 1024;  // long, since storing the tiles' sums is slow
  static constexpr int passes(int) { return 1; }

  ~MatrixUnit() {
    if (configured_) release_tiles();
  }

  // Tiles round floats in their own way, so every height takes them. Integer sums are exact.
  template <class Source>
  const std::byte* multiply(const Source& reader, const Slice& slice,
                            const typename Reader::Span* x, int rows, Ahead& ahead, Sums out) {
    if constexpr (kBytes) {
      if (rows <= VectorUnit<Reader>::kRows)
        return VectorUnit<Reader>().multiply(reader, slice, x, rows, ahead, out);
    }
    if (!configured_) configure(slice.period);
    Walk<Source> walk{reader, ahead, x, rows, slice.period};
    alignas(64) float sums[kRows][kPanel];
    if constexpr (kIsScaled<Source>) __builtin_memset(sums, 0, rows * sizeof *sums);
    if constexpr (kBytes)
      with_scaling<Source>(
          slice, [&]<int, Scaling kScaling>() { walk.template integers<kScaling>(slice, sums); });
    else
      walk.floats(slice, sums);
    if (slice.adds)
      add_sums(out, sums, rows);
    else
      __builtin_memcpy(out, sums, rows * sizeof *sums);
    ahead = walk.ahead;
    return walk.reader.at;
  }

 private:
  static constexpr bool kBytes = kIsInteger<Reader>;
  static constexpr int kInputBytes = kBytes ? 1 : sizeof(Bf16);
  static constexpr size_t kLine = 4 * kPanel;  // a word for each of the panel's rows

  // The state belongs to the thread, and other libraries may change it between our tasks.
  void configure(int period) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 0, 0, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16};
    } config;
    config.row_bytes[4] = config.row_bytes[5] = period * kInputBytes;
    config.rows[6] = config.rows[7] = period * kInputBytes / 4;
    configure_tiles(&config);
    configured_ = true;
  }

  template <class Source>
  struct Walk {
    // Whether the panel already holds what the tiles multiply.
    static constexpr bool kInPlace = !requires { typename Source::Plain; };
    Source reader;
    Ahead ahead;
    const typename Reader::Span* const x;
    const int rows, period;

    INLINE const typename Reader::Span* spans(int k) const {
      return x + k / kSpan * tile_height(rows);
    }

    // sums = the product of inputs [begin, end).
    INLINE void sum(int begin, int end, Sums sums) {
      const bool tall = rows > 16;
      zero_tile<0>(), zero_tile<1>();
      if (tall) zero_tile<2>(), zero_tile<3>();
      for (int k = begin; k < end; k += period) {
        alignas(64) std::byte expanded[kSpan * kInputBytes * kPanel];
        const std::byte* weights = next_weights(expanded);
        load_tile<4>(spans(k)->values + k % kSpan, sizeof *x);
        load_tile<6>(weights, kLine);
        dot_tiles<kBytes, 0, 4, 6>();
        load_tile<7>(weights + kLine / 2, kLine);
        dot_tiles<kBytes, 1, 4, 7>();
        if (!tall) continue;
        load_tile<5>(spans(k)[16].values + k % kSpan, sizeof *x);
        dot_tiles<kBytes, 2, 5, 6>();
        dot_tiles<kBytes, 3, 5, 7>();
      }
      store_tile<0>(sums[0], kLine), store_tile<1>(sums[0] + kLanes, kLine);
      if (tall) store_tile<2>(sums[16], kLine), store_tile<3>(sums[16] + kLanes, kLine);
    }

    INLINE const std::byte* next_weights(std::byte* to) {
      const std::byte* const weights = kInPlace ? reader.at : to;
      for (int k = 0; k < period; k += kBlock) {
        ahead.fetch();
        if constexpr (kInPlace) {
          reader.at += kBlock * kInputBytes * kPanel;
        } else {
          reader.template block<2>(0, [&](int, const Words(&w)[2]) INLINE_LAMBDA {
            store(to, w[0]), store(to + kLine / 2, w[1]);
            to += kLine;
          });
        }
      }
      return weights;
    }

    INLINE void floats(const Slice& slice, Sums out) {
      if constexpr (!kIsScaled<Reader>) {
        sum(0, slice.depth, out);
      } else {
        for (int k = 0; k < slice.depth; k += slice.group) {
          alignas(64) float part[kRows][kPanel];
          if (k) reader.group();
          sum(k, lesser(slice.depth, k + slice.group), part);
          add_group(part, {reader.scale(0), reader.scale(kLanes)}, out);
        }
      }
    }

    INLINE void add_group(Sums part, const Vec (&scales)[2], Sums out) const {
      for (int r = 0; r < rows; ++r) {
        UNROLLED (v, 2) {
          float* sum = out[r] + v * kLanes;
          store(sum, fma(load(part[r] + v * kLanes), scales[v], load(sum)));
        }
      }
    }

    // The float steps are those of add_spans and add_groups. They run a period behind, while the
    // tiles are busy.
    template <Scaling kScaling>
    INLINE void integers(const Slice& slice, Sums out) {
      alignas(64) float dots[2][kRows][kPanel], part[kRows][kPanel] = {};
      for (int k = 0, next_group = slice.group, turn = 0; k <= slice.depth;
           k += period, turn ^= 1) {
        const bool ends_group = k == next_group || k == slice.depth;
        const Source behind = reader;
        if (k < slice.depth) {
          if (ends_group) reader.group(), next_group += slice.group;
          sum(k, k + period, dots[turn]);
        }
        if (!k) continue;
        const auto step = [&](Vec sum, Vec dot, int lane, const auto& span,
                              int half) INLINE_LAMBDA {
          if constexpr (kScaling == Scaling::kGroups)
            return fma(dot - kRounder, splat(span.scales[half]), sum);
          else
            return add_dot<kScaling>(sum, dot, behind.scale(lane), behind, lane, span, half);
        };
        add_dots(k - period, dots[turn ^ 1], kScaling == Scaling::kGroups ? part : out, step);
        if (kScaling == Scaling::kGroups && ends_group) {
          add_group(part, {behind.scale(0), behind.scale(kLanes)}, out);
          __builtin_memset(part, 0, sizeof part);
        }
      }
    }

    // Tiles read int8 weights in place, where they carry no offset.
    template <class Step>
    INLINE void add_dots(int k, Sums dots, Sums out, const Step& step) const {
      const int half = k % kSpan / kBlock;
      for (int r = 0; r < rows; ++r) {
        const auto& span = spans(k)[r];
        const uint32_t start = Source::kSmall ? span.starts[half] : bits_as<int32_t>(kRounder);
        UNROLLED (v, 2) {
          const Vec dot = bits_as<Vec>(load<Words>(dots[r] + v * kLanes) + start);
          float* sum = out[r] + v * kLanes;
          store(sum, step(load(sum), dot, v * kLanes, span, half));
        }
      }
    }
  };

  bool configured_ = false;
};

// Tiles have no use for fp32 inputs.
template <class Reader>
  requires(sizeof(typename Reader::Span) < sizeof(FloatSpan<float>))
struct UnitFor<Reader> {
  using Type = MatrixUnit<Reader>;
};

}  // namespace ferrule::FERRULE_ISA
