// The check on everything that Python hands to native code.
#pragma once

#include <stdexcept>

namespace ferrule {

// Python sees a ValueError.
inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

}  // namespace ferrule
