#include "bf12.h"

#include <algorithm>

#include "numbers.h"

namespace ferrule {

constexpr size_t kPairBytes = 4 * kPanel, kRawBytes = 8 * kPairBytes, kBf12Bytes = 6 * kPairBytes;

void pack_bf12(const Kernels& kernels, const PanelRows& rows, Matrix& matrix, Arena& arena,
               Pool& pool) {
  const size_t blocks = matrix.depth / kBlock, panels = matrix.panels;
  auto* raw = arena.take<uint8_t>(panels * blocks);
  auto* starts = arena.take<size_t>(panels + 1);
  auto* factors = arena.take<float>(panels * kPanel);
  std::vector<uint16_t> tops(panels * kPanel);
  pool.run(matrix.panels, [&](int panel, int) {
    uint8_t* flags = raw + panel * blocks;
    kernels.survey_bf12(rows.of_panel(panel), &tops[panel * kPanel], flags);
    for (int place = panel * kPanel; place < (panel + 1) * kPanel; ++place)
      factors[place] = to_float(static_cast<Bf16>(tops[place]));
    starts[panel + 1] =
        blocks * kBf12Bytes + std::count(flags, flags + blocks, 1) * (kRawBytes - kBf12Bytes);
  });
  for (size_t panel = 0; panel < panels; ++panel) starts[panel + 1] += starts[panel];

  auto* data = arena.take<std::byte>(starts[panels]);
  pool.run(matrix.panels, [&](int panel, int) {
    kernels.encode_bf12(rows.of_panel(panel), &tops[panel * kPanel], raw + panel * blocks,
                        data + starts[panel]);
  });
  matrix.data = data;
  matrix.panel_bytes = starts[panels] / panels;
  matrix.panel_starts = starts;
  matrix.raw_blocks = raw;
  matrix.factors = factors;
}

}  // namespace ferrule
