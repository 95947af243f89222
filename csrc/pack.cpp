#include "pack.h"

#include <algorithm>
#include <cstring>

#include "bf12.h"
#include "numbers.h"
#include "planes.h"
#include "require.h"

namespace ferrule {
namespace {

using RowTable = std::vector<const std::byte*>;

int bits_of(Format format) {
  switch (format) {
    case Format::kFp32:
      return 32;
    case Format::kE4m3:
    case Format::kInt8:
      return 8;
    case Format::kNibble:
      return 4;
    default:
      return 16;
  }
}

size_t scale_bytes(Format format) { return format == Format::kE4m3 ? 4 : 2; }

size_t header_bytes(const Matrix& matrix) {
  return matrix.group ? kPanel * (scale_bytes(matrix.format) + 2 * matrix.has_zeros) : 0;
}

// Where a source row goes: its panel times kPanel, plus its lane.
int place(const Matrix& matrix, int row) {
  if (!matrix.gated) return row;
  const int output = row % matrix.rows;
  return output / kHalfPanel * kPanel + row / matrix.rows * kHalfPanel + output % kHalfPanel;
}

// Each place's source row; null for the padding.
RowTable rows_by_place(const Matrix& matrix, const std::vector<Slab>& slabs, size_t row_bytes) {
  RowTable rows(size_t{kPanel} * matrix.panels);
  const int count = matrix.rows << matrix.gated;
  int row = 0;
  for (const Slab& slab : slabs) {
    require(slab.row_bytes == row_bytes && slab.rows <= count - row, "a part has the wrong shape");
    for (int i = 0; i < slab.rows; ++i) rows[place(matrix, row++)] = slab.data + i * row_bytes;
  }
  require(row == count, "a part has the wrong shape");
  return rows;
}

std::vector<BlockRow> blocks_by_place(const Matrix& matrix, const Source& source) {
  require(source.types.size() == source.values.size(), "each part needs a type");
  require(source.first_column >= 0 && source.first_column % kSpan == 0 &&
              matrix.columns == matrix.depth,
          "blocks are cut at multiples of 32 columns");
  std::vector<BlockRow> rows(size_t{kPanel} * matrix.panels);
  for (int part = 0, row = 0; part < std::ssize(source.values); ++part) {
    const Slab& slab = source.values[part];
    const BlockType& type = block_type(source.types[part]);
    require(slab.row_bytes == block_row_bytes(type, source.first_column, matrix.columns),
            "a part has the wrong shape");
    for (int i = 0; i < slab.rows; ++i)
      rows[place(matrix, row++)] = {slab.data + i * slab.row_bytes, &type};
  }
  return rows;
}

const float* by_place(const Matrix& matrix, std::span<const float> values, Arena& arena) {
  if (values.empty()) return nullptr;
  require(std::ssize(values) == matrix.rows << matrix.gated, "a vector has the wrong size");
  auto* placed = arena.take<float>(kPanel * matrix.panels);
  for (int row = 0; row < std::ssize(values); ++row) placed[place(matrix, row)] = values[row];
  return placed;
}

void describe_codes(const Source& source, Matrix& matrix, Arena& arena) {
  require(source.group > 0 && source.group % kBlock == 0, "a group is a multiple of 16 inputs");
  matrix.group = source.group >= matrix.columns ? matrix.depth : source.group;
  matrix.has_zeros = !source.zeros.empty();
  require(!matrix.has_zeros || source.format == Format::kNibble, "only nibbles have zero points");
  if (source.format == Format::kNibble) {
    require(source.table.size() == 16, "a nibble has 16 values");
    for (int i = 0; i < 16; ++i) {
      require(-kNibbleOffset <= source.table[i] && source.table[i] < kNibbleOffset,
              "a nibble's value is out of range");
      matrix.table[i] = static_cast<uint8_t>(source.table[i] + kNibbleOffset);
    }
  }
  matrix.power_scales = source.power_scales;
  require(!matrix.power_scales ||
              (source.format == Format::kNibble && matrix.group == kSpan && !matrix.has_zeros),
          "only plain nibbles in groups of 32 take inputs that are scaled by powers of two");
  matrix.rotated = source.rotated;
  require(!matrix.rotated || (matrix.columns == matrix.depth && source.order.empty()),
          "only whole spans in their own order can be rotated");
  if (source.order.empty()) return;
  const auto is_column = [&](int32_t k) { return 0 <= k && k < matrix.columns; };
  require(std::ssize(source.order) == matrix.columns &&
              std::all_of(source.order.begin(), source.order.end(), is_column),
          "the order does not list the columns");
  auto* order = arena.take<int32_t>(source.order.size());
  std::copy(source.order.begin(), source.order.end(), order);
  matrix.order = order;
}

}  // namespace

Matrix pack(const Kernels& kernels, const Source& source, Arena& arena, Pool& pool) {
  int64_t stored = 0;
  for (const Slab& slab : source.values) stored += slab.rows;
  require(0 < stored && stored < 1 << 24 && 0 < source.columns && source.columns < 1 << 24,
          "a matrix is empty or too large");
  require(!source.gated || stored % 2 == 0, "a gated matrix has two equal halves");

  Matrix matrix{};
  matrix.format = source.format;
  matrix.gated = source.gated;
  matrix.rows = static_cast<int>(stored >> source.gated);
  matrix.columns = source.columns;
  matrix.depth = round_up(source.columns, kSpan);
  matrix.panels = ceil_div(matrix.rows, kPanel >> source.gated);
  matrix.factors = by_place(matrix, source.factors, arena);
  matrix.bias = by_place(matrix, source.bias, arena);
  if (source.format == Format::kPlanes) {
    pack_planes(blocks_by_place(matrix, source), source.first_column, matrix, arena, pool);
    return matrix;
  }

  const size_t bits = bits_of(source.format), scale = scale_bytes(source.format);
  if (bits < 16) describe_codes(source, matrix, arena);
  const int group = matrix.group ? matrix.group : matrix.depth;
  const size_t groups = ceil_div(matrix.columns, group), header = header_bytes(matrix);
  const size_t row_bytes = ceil_div(matrix.columns * bits, 8), group_bytes = group * bits / 8;
  const RowTable values = rows_by_place(matrix, source.values, row_bytes);
  const PanelRows rows{values.data(), row_bytes, row_bytes * (kPanel >> matrix.gated)};
  if (source.format == Format::kBf12) {
    require(!matrix.factors, "bf16 rows take no factors");
    pack_bf12(kernels, rows, matrix, arena, pool);
    return matrix;
  }
  const RowTable scales =
      header ? rows_by_place(matrix, source.scales, groups * scale) : RowTable{};
  const RowTable zeros =
      matrix.has_zeros ? rows_by_place(matrix, source.zeros, groups) : RowTable{};

  matrix.panel_bytes = ceil_div(matrix.depth, group) * header + matrix.depth * bits / 8 * kPanel;
  std::byte* data = arena.take<std::byte>(matrix.panel_bytes * matrix.panels);
  pool.run(matrix.panels, [&](int panel, int) {
    const int first = panel * kPanel;
    std::byte* to = data + panel * matrix.panel_bytes;
    kernels.lay_panel(source.format, rows.of_panel(panel), group_bytes, header, to);
    for (size_t g = 0; header && g < groups; ++g, to += header + group_bytes * kPanel) {
      for (int lane = 0; lane < kPanel; ++lane) {
        if (!values[first + lane]) continue;
        const std::byte* from = scales[first + lane] + g * scale;
        // A constant size makes the copy one move.
        scale == 2 ? std::memcpy(to + lane * 2, from, 2) : std::memcpy(to + lane * 4, from, 4);
        if (matrix.has_zeros) to[kPanel * scale + 2 * lane] = zeros[first + lane][g];
      }
    }
  });
  matrix.data = data;
  return matrix;
}

}  // namespace ferrule
