// Times a kernel set's bare loops on all threads.
#pragma once

#include <utility>

#include "ops.h"

namespace ferrule {

// Bytes a second, from so much new memory.
double read_rate(const Peaks& loops, Pool& pool, size_t bytes);

// Operations a second: on floats, and on integers.
std::pair<double, double> arithmetic_rates(const Peaks& loops, Pool& pool);

}  // namespace ferrule
