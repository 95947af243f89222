#include "adapters.h"

#include <algorithm>

#include "require.h"

namespace ferrule {
namespace {

constexpr const char* kNoSlot = "there is no such adapter slot";

}  // namespace

AdapterTable::AdapterTable(int slots, int rank, int row_sets) : slots_(slots), rank_(rank) {
  for (int size : {slots, rank, row_sets})
    require(0 < size && size <= 4096, "a limit of the adapters is out of range");
  row_sets_.resize(row_sets);
}

int AdapterTable::add_weight(int columns, int parts) {
  require(0 < parts && parts <= 64, "a weight has too many parts");
  weights_.push_back({columns, parts, std::vector<LoraPart>(slots_ * parts)});
  return static_cast<int>(weights_.size()) - 1;
}

Lora AdapterTable::lora(int weight, int columns, int row_set) const {
  const WeightParts& own = weights_.at(weight);
  require(own.columns == columns, "an adapter's inputs are those of its weight");
  return {&row_sets_.at(row_set).view, own.parts.data(), own.count, round_up(rank_, kHalfPanel)};
}

void AdapterTable::set(int slot, int weight, int part, const LoraPart& matrices, int column_pairs) {
  WeightParts& own = weights_.at(weight);
  require(0 <= slot && slot < slots_, kNoSlot);
  require(0 <= part && part < own.count && column_pairs == ceil_div(own.columns, 2) &&
              matrices.rank <= round_up(rank_, 2) && matrices.first_half >= 0,
          "an adapter does not fit its weight");
  own.parts[slot * own.count + part] = matrices;
}

void AdapterTable::clear(int slot) {
  require(0 <= slot && slot < slots_, kNoSlot);
  for (WeightParts& own : weights_)
    std::fill_n(own.parts.begin() + slot * own.count, own.count, LoraPart{});
}

void AdapterTable::assign(const std::vector<std::vector<int32_t>>& slots) {
  require(slots.empty() || slots.size() == row_sets_.size(), "each row set needs its slots");
  for (const auto& rows : slots) {
    for (int32_t slot : rows) require(-1 <= slot && slot < slots_, kNoSlot);
  }
  for (size_t set = 0; set < row_sets_.size(); ++set) {
    row_sets_[set].slots = slots.empty() ? std::vector<int32_t>{} : slots[set];
    row_sets_[set].cut_tiles();
  }
}

void AdapterTable::keep_rows(std::span<const int32_t> rows) {
  RowSet& own = row_sets_[0];
  if (own.slots.empty()) return;
  std::vector<int32_t> kept;
  for (int32_t row : rows) kept.push_back(own.slots.at(row));
  own.slots = std::move(kept);
  own.cut_tiles();
}

void AdapterTable::RowSet::cut_tiles() {
  std::vector<int32_t> order;
  for (int row = 0; row < std::ssize(slots); ++row)
    if (slots[row] >= 0) order.push_back(row);
  std::ranges::stable_sort(order, {}, [&](int32_t row) { return slots[row]; });
  tiles.clear();
  for (int32_t row : order) {
    if (tiles.empty() || tiles.back().slot != slots[row] || tiles.back().count == kAdapterTile)
      tiles.push_back({slots[row], 0, {}});
    tiles.back().rows[tiles.back().count++] = row;
  }
  view = {{slots.data(), static_cast<int>(slots.size())},
          {tiles.data(), static_cast<int>(tiles.size())}};
}

}  // namespace ferrule
