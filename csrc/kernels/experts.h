// A mixture of experts: routes each row, then runs each chosen expert once over all its rows.
#pragma once

#include "product.h"

namespace ferrule::FERRULE_ISA {

// Chooses one row's experts. Whatever the logits hold, the choices are valid and distinct.
class Router {
 public:
  Router(const Experts& op, Carver& memory)
      : op_(op),
        count_(op.logits.width),
        scores_(memory.take<float>(round_up(count_, kLanes))),
        ranks_(memory.take<float>(count_)),
        groups_(memory.take<float>(op.routing.groups)) {}

  // Returns whether the weights are finite.
  bool route(const float* logits, int32_t* chosen, float* weights) const {
    const Routing& rule = op_.routing;
    score(logits);
    for (int e = 0; e < count_; ++e) {
      const float rank = op_.bias ? scores_[e] + op_.bias[e] : scores_[e];
      ranks_[e] = rank > -1e30f ? lesser(rank, 1e30f) : -1e30f;
    }
    if (rule.kept_groups < rule.groups) drop_groups();
    float total = 0;
    for (int i = 0; i < rule.top_k; ++i) {
      chosen[i] = take_best(ranks_, count_);
      total += weights[i] = scores_[chosen[i]];
    }
    const float scale = rule.normalize ? rule.scale / (total + 1e-20f) : rule.scale;
    for (int i = 0; i < rule.top_k; ++i) weights[i] *= scale;
    return total < kInfinity;
  }

 private:
  void score(const float* logits) const {
    Vec peaks = splat(-kInfinity), total{};
    for (int e = 0; e < count_; e += kLanes)
      peaks = max(load_some(logits + e, count_ - e, -kInfinity), peaks);
    const float peak = max_of(peaks);
    for (int e = 0; e < count_; e += kLanes) {
      const Vec x = load_some(logits + e, count_ - e, -kInfinity);
      store(scores_ + e, op_.routing.sigmoid ? sigmoid(x) : exp(x - peak));
      total += load(scores_ + e);
    }
    if (op_.routing.sigmoid) return;
    for (int e = 0; e < count_; e += kLanes) store(scores_ + e, load(scores_ + e) / sum_of(total));
  }

  void drop_groups() const {
    const Routing& rule = op_.routing;
    const int size = count_ / rule.groups;
    for (int g = 0; g < rule.groups; ++g) {
      float best = -kInfinity, second = -kInfinity;
      for (int e = g * size; e < (g + 1) * size; ++e) {
        second = greater(second, lesser(best, ranks_[e]));
        best = greater(best, ranks_[e]);
      }
      groups_[g] = rule.group_best == 2 ? best + second : best;
    }
    for (int i = 0; i < rule.kept_groups; ++i) take_best(groups_, rule.groups);
    for (int e = 0; e < count_; ++e)
      if (groups_[e / size] != -kInfinity) ranks_[e] = -kInfinity;
  }

  // The first of the largest, which is then struck out.
  static int take_best(float* values, int count) {
    int best = 0;
    for (int i = 1; i < count; ++i) best = values[i] > values[best] ? i : best;
    values[best] = -kInfinity;
    return best;
  }

  const Experts& op_;
  const int count_;
  float *const scores_, *const ranks_, *const groups_;
};

// A pick is one row's use of one expert; row r's are numbered from r * top_k, best first.
struct Picks {
  int32_t *experts, *sorted, *sorted_rows, *ends;
  float* weights;
  Product* products;

  Picks(Carver& memory, size_t picks, size_t expert_count)
      : experts(memory.take<int32_t>(picks)),
        sorted(memory.take<int32_t>(picks)),
        sorted_rows(memory.take<int32_t>(picks)),
        ends(memory.take<int32_t>(expert_count + 1)),
        weights(memory.take<float>(picks)),
        products(memory.take<Product>(expert_count)) {}

  // Afterwards expert e's picks end at ends[e], where the next one's begin.
  void sort(int picks, int expert_count, int top_k) const {
    for (int e = 0; e <= expert_count; ++e) ends[e] = 0;
    for (int pick = 0; pick < picks; ++pick) ++ends[experts[pick] + 1];
    for (int e = 0; e < expert_count; ++e) ends[e + 1] += ends[e];
    for (int pick = 0; pick < picks; ++pick) {
      const int at = ends[experts[pick]]++;
      sorted[at] = pick;
      sorted_rows[at] = pick / top_k;
    }
  }
};

inline void experts(const Experts& op, const Context& context) {
  const int rows = context.batch.rows, top_k = op.routing.top_k, count = op.logits.width;
  Carver scratch(context.shared);
  const Picks picks(scratch, static_cast<size_t>(rows) * top_k, count);
  for_rows(context, rows, [&](int row, int thread) {
    Carver memory(context, thread);
    if (!Router(op, memory)
             .route(op.logits[row], picks.experts + row * top_k, picks.weights + row * top_k))
      context.batch.faults[row] = 1;
  });
  picks.sort(rows * top_k, count, top_k);

  const auto apply = [&](List<Matrix> weights, Rows out, Rows x, const int32_t* x_rows) {
    int used = 0;
    for (int e = 0, first = 0; e < count; first = picks.ends[e++]) {
      if (picks.ends[e] == first) continue;
      picks.products[used++] = {weights.data + e,      out,           x,
                                picks.ends[e] - first, op.activation, 1,
                                picks.sorted + first,  x_rows + first};
    }
    multiply(picks.products, used, scratch, context);
  };
  apply(op.gate_up, op.inner, op.x, picks.sorted_rows);
  apply(op.down, op.results, op.inner, picks.sorted);

  for_rows(context, rows, [&](int row) {
    for (int i = 0; i < op.out.width; i += kLanes) {
      const int left = op.out.width - i;
      Vec sum{};
      for (int pick = row * top_k; pick < (row + 1) * top_k; ++pick)
        sum = fma(load_some(op.results[pick] + i, left), splat(picks.weights[pick]), sum);
      if (op.shared.data) sum += load_some(op.shared[row] + i, left);
      store_some(op.out[row] + i, left, sum);
    }
  });
}

inline Needs experts_needs(const Experts& op, const Context&, const Limits& limits) {
  const size_t picks = static_cast<size_t>(limits.step_rows) * op.routing.top_k;
  Carver shared, own;
  Picks(shared, picks, op.logits.width);
  Router(op, own);
  const int widest = greater(op.x.width, op.inner.width);
  const Needs products = product_needs(shared, picks, op.logits.width, widest);
  return {products.shared_bytes, greater(products.own_bytes, own.bytes())};
}

}  // namespace ferrule::FERRULE_ISA
