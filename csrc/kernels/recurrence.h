// The driver of every op with recurrent state, which itself only advances a state by one row.
#pragma once

#include "tile.h"

namespace ferrule::FERRULE_ISA {

inline Needs recurrence_needs(const Recurrence& op, int unit_width) {
  Carver own;
  own.take<float>(static_cast<size_t>(op.state.planes) * unit_width);
  return {0, own.bytes()};
}

// The state's columns are cut into units that do not depend on each other. A task takes one unit of
// one sequence through all of its rows, so neither threads nor chunks can change a bit.
//
// advance(unit, row, from, to) reads the unit's planes in `from`, writes all of `to`, which may be
// the same memory, and writes the unit's part of the row's output.
template <class Advance>
void recur(const Recurrence& op, const Context& context, int unit_width, const Advance& advance) {
  const StateRuns& runs = context.batch.states;
  const StatePlace& state = op.state;
  const int units = ceil_div(state.width, unit_width);
  context.pool->run(runs.count * units, [&](int task, int thread) {
    // Runs differ in length, so each thread's stretch of the tasks has a part of every run.
    const int unit = task / runs.count, run = task % runs.count;
    const int first = unit * unit_width, width = lesser(unit_width, state.width - first);
    const auto entry = [&](int number) INLINE_LAMBDA {
      return Rows{state.entries[number] + first, static_cast<size_t>(state.width), width};
    };
    const size_t floats = static_cast<size_t>(state.planes) * width;
    const Rows scratch{Carver(context, thread).take<float>(floats), static_cast<size_t>(width),
                       width};
    Rows from = scratch;
    for (int i = runs.starts[run]; i < runs.starts[run + 1]; ++i) {
      const StateUpdate& update = runs.updates[i];
      if (update.source >= 0) from = entry(update.source);
      if (update.source == kZeroState) __builtin_memset(scratch.data, 0, floats * sizeof(float));
      const Rows to = update.targets[0] < 0 ? scratch : entry(update.targets[0]);
      advance(unit, update.row, from, to);
      for (int copy = 1; copy < kMostTargets && update.targets[copy] >= 0; ++copy) {
        for (int plane = 0; plane < state.planes; ++plane)
          __builtin_memmove(entry(update.targets[copy])[plane], to[plane], width * sizeof(float));
      }
      from = to;
    }
  });
}

}  // namespace ferrule::FERRULE_ISA
