// Reads tokens' rows back from a packed matrix, so that a tied head is held only once.
#pragma once

#include "readers.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

template <class Reader>
void read_row(const Matrix& table, int row, float scale, float* out) {
  const int lane = row % kPanel / kLanes * kLanes, own = row % kLanes;
  const int group = kIsScaled<Reader> ? table.group : table.depth;
  Reader reader(table, row / kPanel);
  float factor = 1;
  for (int k = 0; k < table.columns; k += kBlock) {
    if (k % group == 0) {
      factor = table.factors ? table.factors[row] : 1;
      if constexpr (kIsScaled<Reader>) reader.group(), factor *= reader.scale(lane)[own];
    }
    float values[kBlock];
    for (int line = 0; line < 16; ++line) prefetch(reader.at + 2048 + 64 * line);
    reader.template block<1>(lane, [&](int i, const auto& w) INLINE_LAMBDA {
      if constexpr (kIsInteger<Reader>) {
        UNROLLED (j, 4)
          values[i + j] = static_cast<int8_t>((w[0][own] >> 8 * j) - Reader::Span::kWeightOffset);
      } else if constexpr (requires { w[0] << 16; }) {
        UNROLLED (j, 2) values[i + j] = to_float(static_cast<Bf16>(w[0][own] >> 16 * j));
      } else {
        values[i] = w[0][own];
      }
    });
    for (int i = 0; i < lesser(kBlock, table.columns - k); ++i)
      out[table.order ? table.order[k + i] : k + i] = values[i] * factor * scale;
  }
  for (int k = 0; table.rotated && k < table.columns; k += kSpan) {
    Vec span[kSpanVecs];
    __builtin_memcpy(span, out + k, sizeof span);
    hadamard(span);
    __builtin_memcpy(out + k, span, sizeof span);
  }
}

template <class Reader>
  requires kIsPlanar<Reader>
void read_row(const Matrix& table, int row, float scale, float* out) {
  const int lane = row % kPanel / kLanes * kLanes, own = row % kLanes;
  const PlaneCursor cursor(table, row / kPanel);
  for (int k = 0; k < table.columns; k += kSpan) {
    const PlaneSpan rows = cursor.rows(k / kSpan, lane / kHalfPanel, lane);
    for (int line = 0; line < rows.planes.bytes; line += 64)
      prefetch(rows.record + 4 * cursor.panel.span_bytes() + line);
    int8_t codes[kSpan];
    rows.codes(0, [&](const Words(&words)[kSpan / 4]) INLINE_LAMBDA {
      UNROLLED (i, kSpan / 4) store<uint32_t>(codes + 4 * i, words[i][own]);
    });
    for (int first = 0; first < kSpan; first += kBlock) {
      Vec scales, minimums;
      rows.group(first / kBlock, scales, minimums);
      for (int i = first; i < first + kBlock; ++i)
        out[k + i] = (codes[i] * scales[own] + minimums[own]) * scale;
    }
  }
}

// The step has all of an encoder's sequence, so the row's earlier tokens lie just before it.
inline int position_without(int padding, const Batch& batch, int row) {
  if (batch.tokens[row] == padding) return 0;
  int position = 0;
  for (int at = row; at >= 0 && at >= row - batch.positions[row]; --at)
    position += batch.tokens[at] != padding;
  return position;
}

inline void embed(const Embed& op, const Context& context) {
  const Batch& batch = context.batch;
  const int32_t* ids = op.by == Lookup::kTokens      ? batch.tokens
                       : op.by == Lookup::kPositions ? batch.positions
                                                     : batch.token_types;
  for_rows(context, batch.rows, [&](int row) {
    const int own =
        (op.padding < 0 ? ids[row] : position_without(op.padding, batch, row)) - op.first;
    if (own < 0 || own >= op.table->rows) {
      __builtin_memset(op.out[row], 0, op.out.width * sizeof(float));
      return;
    }
    with_reader(*op.table,
                [&]<class Reader>() { read_row<Reader>(*op.table, own, op.scale, op.out[row]); });
  });
}

}  // namespace ferrule::FERRULE_ISA
