#include "pack.h"

#include <algorithm>
#include <cstring>

#include "numbers.h"
#include "require.h"

namespace ferrule {
namespace {

// Where a source row goes: its panel times kPanel, plus its lane.
int place(const Matrix& matrix, int row) {
  if (!matrix.gated) return row;
  constexpr int kHalf = kPanel / 2;
  const int output = row % matrix.rows;
  return output / kHalf * kPanel + row / matrix.rows * kHalf + output % kHalf;
}

// Each place's source row; null for the padding.
std::vector<const std::byte*> rows_by_place(const Matrix& matrix, const std::vector<Slab>& slabs,
                                            size_t row_bytes) {
  std::vector<const std::byte*> rows(size_t{kPanel} * matrix.panels);
  const int count = matrix.rows << matrix.gated;
  int row = 0;
  for (const Slab& slab : slabs) {
    require(slab.row_bytes == row_bytes && slab.rows <= count - row, "a part has the wrong shape");
    for (int i = 0; i < slab.rows; ++i) rows[place(matrix, row++)] = slab.data + i * row_bytes;
  }
  require(row == count, "a part has the wrong shape");
  return rows;
}

// Lays 32 rows side by side, a Unit at a time. The panel starts out as zeros.
template <class Unit>
void interleave(const std::byte* const* rows, size_t row_bytes, std::byte* panel) {
  constexpr size_t kLine = 64, kUnit = sizeof(Unit);
  for (size_t at = 0; at < row_bytes; at += kLine) {
    for (int lane = 0; lane < kPanel; ++lane) {
      if (!rows[lane]) continue;
      Unit line[kLine / kUnit] = {};
      const size_t bytes = std::min(kLine, row_bytes - at);
      __builtin_prefetch(rows[lane] + at + 4 * kLine);
      if (bytes == kLine)
        std::memcpy(line, rows[lane] + at, kLine);
      else
        std::memcpy(line, rows[lane] + at, bytes);
      Unit* out = reinterpret_cast<Unit*>(panel + at * kPanel) + lane;
      for (size_t i = 0; i < kLine / kUnit; ++i) out[i * kPanel] = line[i];
    }
  }
}

}  // namespace

Matrix pack(const Source& source, Arena& arena, Pool& pool) {
  int64_t stored = 0;
  for (const Slab& slab : source.values) stored += slab.rows;
  require(0 < stored && stored < 1 << 24 && 0 < source.columns && source.columns < 1 << 24,
          "a matrix is empty or too large");
  require(!source.gated || stored % 2 == 0, "a gated matrix has two equal halves");
  require(source.bias.empty() || std::ssize(source.bias) == stored, "the bias has the wrong size");

  Matrix matrix{};
  matrix.format = source.format;
  matrix.gated = source.gated;
  matrix.rows = static_cast<int>(stored >> source.gated);
  matrix.columns = source.columns;
  matrix.depth = round_up(source.columns, kSpan);
  matrix.panels = ceil_div(matrix.rows, kPanel >> source.gated);

  const size_t element = source.format == Format::kFp32 ? 4 : 2;
  const size_t row_bytes = source.columns * element;
  const auto rows = rows_by_place(matrix, source.values, row_bytes);
  matrix.panel_bytes = matrix.depth * element * kPanel;
  std::byte* data = arena.take(matrix.panel_bytes * matrix.panels);
  const auto lay = source.format == Format::kFp16 ? interleave<uint16_t> : interleave<uint32_t>;
  pool.run(matrix.panels, [&](int panel, int) {
    lay(&rows[panel * kPanel], row_bytes, data + panel * matrix.panel_bytes);
  });
  matrix.data = data;

  if (!source.bias.empty()) {
    auto* bias = reinterpret_cast<float*>(arena.take(rows.size() * sizeof(float)));
    for (int row = 0; row < stored; ++row) bias[place(matrix, row)] = source.bias[row];
    matrix.bias = bias;
  }
  return matrix;
}

void read_row(const Matrix& matrix, int row, float* out) {
  const std::byte* panel = matrix.data + row / kPanel * matrix.panel_bytes;
  const int lane = row % kPanel;
  const auto read = [&]<class T>(const T* values, int run) {
    for (int k = 0; k < matrix.columns; ++k)
      out[k] = to_float(values[(k / run * kPanel + lane) * run + k % run]);
  };
  switch (matrix.format) {
    case Format::kBf16:
      return read(reinterpret_cast<const Bf16*>(panel), 2);
    case Format::kFp16:
      return read(reinterpret_cast<const Fp16*>(panel), 1);
    case Format::kFp32:
      return read(reinterpret_cast<const float*>(panel), 1);
  }
}

}  // namespace ferrule
