// Turns a checkpoint's row-major tensors into a Matrix.
#pragma once

#include <span>
#include <vector>

#include "matrix.h"
#include "pool.h"
#include "system.h"

namespace ferrule {

// Rows that lie back to back, each `row_bytes` long. They need not be aligned.
struct Slab {
  const std::byte* data;
  int rows;
  size_t row_bytes;
};

// A matrix's rows are those of its slabs, in order. If gated, the gate is the first half.
struct Source {
  Format format;
  int columns;
  bool gated;
  std::vector<Slab> values;
  std::span<const float> bias;
};

// Throws std::invalid_argument if the source's sizes disagree.
Matrix pack(const Source& source, Arena& arena, Pool& pool);

}  // namespace ferrule
