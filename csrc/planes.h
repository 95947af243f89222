// Repacks the blocks of a GGUF file as Format::kPlanes, with the very same values.
#pragma once

#include <string>
#include <vector>

#include "arena.h"
#include "matrix.h"

namespace ferrule {

struct BlockType;

// Throws std::invalid_argument unless it is a name of ferrule.weights.blocks.BLOCK_TYPES.
const BlockType& block_type(const std::string& name);

// Of the whole blocks that hold a matrix's columns. `first_column` is their place in the tensor.
size_t block_row_bytes(const BlockType& type, int first_column, int columns);

// A row of blocks. The padding has neither field.
struct BlockRow {
  const std::byte* data;
  const BlockType* type;
};

// `rows` has 32 for each panel, and each 16 are of one type.
void pack_planes(const std::vector<BlockRow>& rows, int first_column, Matrix& matrix, Arena& arena,
                 Pool& pool);

}  // namespace ferrule
