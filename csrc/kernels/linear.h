// The ops that are one matrix product, or one for each head.
#pragma once

#include "multiply.h"

namespace ferrule::FERRULE_ISA {

inline void linear(const Linear& op, const Context& context) {
  const int rows = context.batch.count(op.over);
  Product product{op.weight, op.out, op.x, rows, op.activation, op.scale};
  Carver scratch(context.shared);
  const LoraTerms terms(op.lora, rows, scratch);
  if (op.lora.rows && op.lora.rows->tiles.size) {
    shrink(terms, op.x, context);
    product.lora = &terms;
  }
  multiply(&product, 1, scratch, context);
}

inline Needs linear_needs(const Linear& op, const Context&, const Limits& limits) {
  Carver scratch;
  LoraTerms(op.lora, limits.count(op.over), scratch);
  return product_needs(scratch, limits.count(op.over), 1, op.x.width);
}

inline void head_linear(const HeadLinear& op, const Context& context) {
  const int heads = op.weights.size, in = op.x.width / heads, out = op.out.width / heads;
  Carver scratch(context.shared);
  Product* products = scratch.take<Product>(heads);
  for (int head = 0; head < heads; ++head) {
    products[head] = {op.weights.data + head,
                      {op.out.data + head * out, op.out.stride, out - op.kept},
                      {op.x.data + head * in, op.x.stride, in - op.kept},
                      context.batch.rows};
    products[head].has_parts = false;
  }
  multiply(products, heads, scratch, context);
  for_rows(context, op.kept ? context.batch.rows : 0, [&](int row) {
    for (int end = 1; end <= heads; ++end) {
      __builtin_memmove(op.out[row] + end * out - op.kept, op.x[row] + end * in - op.kept,
                        op.kept * sizeof(float));
    }
  });
}

inline Needs head_linear_needs(const HeadLinear& op, const Context&, const Limits& limits) {
  const size_t heads = op.weights.size;
  Carver scratch;
  scratch.take<Product>(heads);
  return product_needs(scratch, limits.max_batch_tokens * heads, heads, op.weights.data->columns);
}

}  // namespace ferrule::FERRULE_ISA
