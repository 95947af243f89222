#include "isa.h"

#define DECLARE(isa)             \
  namespace ferrule::isa {       \
  extern const Kernels kKernels; \
  }
DECLARE(portable)
DECLARE(avx2)
DECLARE(avx512)
DECLARE(avx512_vnni)
DECLARE(avx512_bf16)

namespace ferrule {

std::vector<KernelSet> usable_kernel_sets() {
  std::vector<KernelSet> sets;
#if defined(__x86_64__)
  // These also check that the operating system saves the registers.
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool avx2 = HAS("avx2") && HAS("fma");  // every such CPU has F16C
  const bool avx512 =
      avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq");
  const bool vnni = avx512 && HAS("avx512vnni");
  if (vnni && HAS("avx512bf16")) sets.push_back({"avx512_bf16", &avx512_bf16::kKernels});
  if (vnni) sets.push_back({"avx512_vnni", &avx512_vnni::kKernels});
  if (avx512) sets.push_back({"avx512", &avx512::kKernels});
  if (avx2) sets.push_back({"avx2", &avx2::kKernels});
#endif
  sets.push_back({"portable", &portable::kKernels});
  return sets;
}

}  // namespace ferrule
