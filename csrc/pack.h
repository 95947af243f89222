// Turns a checkpoint's row-major tensors into a Matrix.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "arena.h"
#include "ops.h"

namespace ferrule {

// Rows that lie back to back, each `row_bytes` long. They need not be aligned.
struct Slab {
  const std::byte* data;
  int rows;
  size_t row_bytes;
};

// A matrix's rows are those of its slabs, in order. If gated, the gate is the first half.
// The fields from `group` on are those of ferrule.weights.forms.Quantized.
struct Source {
  Format format;
  int columns;
  bool gated;
  std::vector<Slab> values;
  std::span<const float> bias;

  int group = 0;
  std::vector<Slab> scales, zeros;
  std::span<const float> factors;
  std::span<const int32_t> order;
  std::span<const int8_t> table;  // each nibble's value
  bool rotated = false, power_scales = false;

  // For kPlanes, as in ferrule.weights.blocks.Blocks: each slab's type, and where a shard begins.
  std::span<const std::string> types = {};
  int first_column = 0;
};

// Throws std::invalid_argument if the source's sizes disagree.
Matrix pack(const Kernels& kernels, const Source& source, Arena& arena, Pool& pool);

}  // namespace ferrule
