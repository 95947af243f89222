// Stores bf16 weights in about 12 bits each, with no loss. Decoding is bound by memory, so it
// gains what this saves.
//
// Nearly all of a row's weights lie within 16 binades of its largest. The row is scaled by a power
// of two that puts those in the exponents 112 to 127, whose top four bits are alike and need not
// be stored. A block in which any weight falls outside stays at 16 bits.
#pragma once

#include "arena.h"
#include "ops.h"

namespace ferrule {

// Fills in the data of a Format::kBf12 matrix, from its bf16 rows.
void pack_bf12(const Kernels& kernels, const PanelRows& rows, Matrix& matrix, Arena& arena,
               Pool& pool);

}  // namespace ferrule
