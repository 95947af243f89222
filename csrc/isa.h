// Which kernel sets this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "ops.h"

namespace ferrule {

struct KernelSet {
  std::string name;
  const Kernels* kernels;
};

// The fastest first. The last runs on any CPU of the architecture.
std::vector<KernelSet> usable_kernel_sets();

}  // namespace ferrule
