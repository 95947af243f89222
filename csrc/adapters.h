// The LoRA adapters in a CpuModel's slots, and which of a step's rows use each.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "ops.h"

namespace ferrule {

class AdapterTable {
 public:
  // `rank` is the highest. A row set is the step's own rows (0), or one micro-batch's gathered.
  AdapterTable(int slots, int rank, int row_sets);

  // Makes room for the parts of one weight in each slot, and gives the weight's number.
  int add_weight(int columns, int parts);
  // What a linear of that weight reads, which stays valid.
  Lora lora(int weight, int columns, int row_set) const;
  // The caller keeps the part's memory alive, and vouches that it has these sizes.
  void set(int slot, int weight, int part, const LoraPart& matrices, int column_pairs);
  void clear(int slot);

  // For each row set, each row's slot or -1. With no sets, no row has an adapter.
  void assign(const std::vector<std::vector<int32_t>>& slots);
  // The step goes on with only these of its own rows.
  void keep_rows(std::span<const int32_t> rows);

 private:
  struct WeightParts {
    int columns, count;
    std::vector<LoraPart> parts;  // [slot][part]
  };
  struct RowSet {
    std::vector<int32_t> slots;
    std::vector<AdapterTile> tiles;
    AdapterRows view{};

    void cut_tiles();
  };

  const int slots_, rank_;
  std::deque<WeightParts> weights_;
  std::vector<RowSet> row_sets_;
};

}  // namespace ferrule
