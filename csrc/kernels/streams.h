// Hyper-connections: several residual streams, which a block reads and writes through weights.
#pragma once

#include "rowwise.h"

namespace ferrule::FERRULE_ISA {

// Divides each of n lines by its sum. Lines start `apart`, and their elements are `step` apart.
inline void normalize_lines(float* matrix, int n, int apart, int step, float eps) {
  for (float* line = matrix; line < matrix + n * apart; line += apart) {
    float sum = 0;
    for (int i = 0; i < n; ++i) sum += line[i * step];
    for (int i = 0; i < n; ++i) line[i * step] /= sum + eps;
  }
}

// A softmax of each row, and then Sinkhorn's steps towards columns and rows that each sum to 1.
inline void sinkhorn(float* matrix, int n, int iterations, float eps) {
  for (float* row = matrix; row < matrix + n * n; row += n) {
    float peak = row[0];
    for (int i = 1; i < n; ++i) peak = greater(peak, row[i]);
    for (int i = 0; i < n; ++i) row[i] = exp(splat(row[i] - peak))[0];
  }
  normalize_lines(matrix, n, n, 1, 0);
  for (int i = 0; i < n * n; ++i) matrix[i] += eps;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    if (iteration) normalize_lines(matrix, n, n, 1, eps);
    normalize_lines(matrix, n, 1, n, eps);
  }
}

inline void stream_weights(const StreamWeights& op, const Context& context) {
  const int n = op.streams;
  for_rows(context, context.batch.rows, [&](int row) {
    const float mean = sum_row<true>(op.x[row], op.x.width) / static_cast<float>(op.x.width);
    const float norm = 1 / __builtin_sqrtf(mean + op.norm_eps);
    float* out = op.out[row];
    for (int i = 0; i < op.out.width; ++i) {
      const float x = op.logits[row][i] * norm * op.scales[lesser(i / n, 2)] + op.bias[i];
      const float gate = sigmoid(splat(x))[0];
      out[i] = i < n ? gate + op.eps : i < 2 * n ? 2 * gate : x;
    }
    if (op.out.width > n) sinkhorn(out + 2 * n, n, op.iterations, op.eps);
  });
}

inline void mix_streams(const MixStreams& op, const Context& context) {
  const int width = op.x.width / op.streams, outputs = op.out.width / width;
  for_rows(context, context.batch.rows, [&](int row) {
    for (int d = 0; d < width; d += kLanes) {
      const int count = width - d;
      for (int to = 0; to < outputs; ++to) {
        Vec sum = op.add.data ? load_some(op.add[row] + d, count) * op.gates[row][to] : Vec{};
        for (int from = 0; from < op.streams; ++from) {
          const Vec weight = splat(op.weights[row][from * outputs + to]);
          sum = fma(load_some(op.x[row] + from * width + d, count), weight, sum);
        }
        store_some(op.out[row] + to * width + d, count, sum);
      }
    }
  });
}

}  // namespace ferrule::FERRULE_ISA
