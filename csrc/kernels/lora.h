// LoRA's term B A x. "Shrink" computes A x before a product, and "expand" adds B times that to
// each tile of the product's sums. Both sum in the order of their inputs, whatever the batch.
#pragma once

#include "panel.h"

namespace ferrule::FERRULE_ISA {

constexpr int kHalfVecs = kHalfPanel / kLanes;

// sums[r] += x[r] times 16 rows of `depth` inputs. It asks for the words `ahead` of those it reads.
template <int R>
INLINE void add_half_panel(Vec (&sums)[R][kHalfVecs], const float* const (&x)[R], int depth,
                           const uint32_t* pairs, size_t ahead) {
  const auto add_input = [&](int k, bool second) INLINE_LAMBDA {
    UNROLLED (v, kHalfVecs) {
      const Words both = load<Words>(pairs + v * kLanes);
      const Vec w = bits_as<Vec>(second ? both & 0xFFFF0000 : both << 16);
      UNROLLED (r, R) sums[r][v] = fma(splat(x[r][k]), w, sums[r][v]);
    }
  };
  for (int k = 0; k + 1 < depth; k += 2, pairs += kHalfPanel) {
    prefetch(pairs + ahead);
    add_input(k, false), add_input(k + 1, true);
  }
  if (depth % 2) add_input(depth - 1, false);
}

// A linear's adapters in one step, with A x for each row as [row][part][rank].
struct LoraTerms {
  const Lora& lora;
  float* shrunk;

  INLINE LoraTerms(const Lora& own, size_t rows, Carver& scratch)
      : lora(own), shrunk(scratch.take<float>(rows * own.part_count * own.rank)) {}

  INLINE const LoraPart& part(int slot, int index) const {
    return lora.parts[slot * lora.part_count + index];
  }
  INLINE float* shrunk_of(size_t row, int index) const {
    return shrunk + (row * lora.part_count + index) * lora.rank;
  }
};

// A task is one tile of an adapter's rows times 16 rows of one part's A.
inline void shrink(const LoraTerms& terms, Rows x, const Context& context) {
  const List<AdapterTile> tiles = terms.lora.rows->tiles;
  const int half_count = terms.lora.rank / kHalfPanel, each = terms.lora.part_count * half_count;
  context.pool->run(tiles.size * each, [&](int task, int) {
    const AdapterTile& tile = tiles.data[task / each];
    const int index = task % each / half_count, first = task % half_count * kHalfPanel;
    const LoraPart& part = terms.part(tile.slot, index);
    if (first >= part.rank) return;
    const uint32_t* const a = part.a + static_cast<size_t>(first) * ceil_div(x.width, 2);
    with_height<kAdapterTile>(tile.count, [&]<int R>() INLINE_LAMBDA {
      const float* inputs[R];
      Vec sums[R][kHalfVecs];
      UNROLLED (r, R) inputs[r] = x[tile.rows[r]];
      clear(sums);
      add_half_panel(sums, inputs, x.width, a, 1024);
      UNROLLED (r, R) {
        float* const to = terms.shrunk_of(tile.rows[r], index) + first;
        UNROLLED (v, kHalfVecs) store(to + v * kLanes, sums[r][v]);
      }
    });
  });
}

// Multiplies a tile's sums by any factors of the weight, and then adds its rows' terms.
[[gnu::noinline]] inline void expand_into(Sums sums, const LoraTerms& terms, const Matrix& weight,
                                          int panel, int first, int rows) {
  for (int r = 0; r < rows; ++r) {
    for (int lane = 0; weight.factors && lane < kPanel; lane += kLanes)
      store(sums[r] + lane, load(sums[r] + lane) * load(weight.factors + panel * kPanel + lane));
    const int slot = terms.lora.rows->slots.data[first + r];
    for (int index = 0; slot >= 0 && index < terms.lora.part_count; ++index) {
      const LoraPart& part = terms.part(slot, index);
      const size_t words = part.rank / 2 * kHalfPanel;
      const float* const inputs[1] = {terms.shrunk_of(first + r, index)};
      UNROLLED (side, 2) {
        const int half = weight.gated ? side * weight.panels + panel : 2 * panel + side;
        if (half < part.first_half || half - part.first_half >= part.half_count) continue;
        float* const to = sums[r] + side * kHalfPanel;
        Vec term[1][kHalfVecs];
        clear(term);
        // The thread's next panel is most likely the one after this.
        add_half_panel(term, inputs, part.rank, part.b + (half - part.first_half) * words,
                       2 * words);
        UNROLLED (v, kHalfVecs) store(to + v * kLanes, load(to + v * kLanes) + term[0][v]);
      }
    }
  }
}

}  // namespace ferrule::FERRULE_ISA
