// A mixture of experts: routes each row, then runs each chosen expert once over all its rows.
#pragma once

#include "multiply.h"

namespace ferrule::FERRULE_ISA {

// Chooses one row's experts. Whatever the logits hold, the choices are valid and distinct.
class Router {
 public:
  Router(const Route& op, Carver& memory)
      : op_(op),
        count_(op.logits.width),
        scores_(memory.take<float>(round_up(count_, kLanes))),
        ranks_(memory.take<float>(count_)),
        groups_(memory.take<float>(op.routing.groups)) {}

  // Returns whether the weights are finite.
  bool route(const float* logits, const float* listed, float* chosen, float* weights) const {
    const Routing& rule = op_.routing;
    score(logits);
    for (int e = 0; e < count_; ++e) {
      const float rank = op_.bias ? scores_[e] + op_.bias[e] : scores_[e];
      ranks_[e] = rank > -1e30f ? lesser(rank, 1e30f) : -1e30f;
    }
    if (listed) take_listed(listed);
    if (rule.kept_groups < rule.groups) drop_groups();
    float total = 0;
    for (int i = 0; i < rule.top_k; ++i) {
      const int best = take_best(ranks_, count_);
      chosen[i] = static_cast<float>(best);
      total += weights[i] = scores_[best];
    }
    const float scale = rule.normalize ? rule.scale / (total + 1e-20f) : rule.scale;
    for (int i = 0; i < rule.top_k; ++i) {
      weights[i] *= scale;
      if (op_.scales) weights[i] *= op_.scales[static_cast<int>(chosen[i])];
    }
    return total < kInfinity;
  }

 private:
  // An expert ranks by how often it is listed, and weighs in as often.
  void take_listed(const float* listed) const {
    for (int e = 0; e < count_; ++e) {
      ranks_[e] = 0;
      for (int i = 0; i < op_.routing.top_k; ++i) ranks_[e] += listed[i] == static_cast<float>(e);
      scores_[e] *= ranks_[e];
    }
  }

  void score(const float* logits) const {
    if (op_.routing.score == RouterScore::kSqrtSoftplus) {
      for (int e = 0; e < count_; ++e) scores_[e] = __builtin_sqrtf(softplus(logits[e]));
      return;
    }
    const bool is_sigmoid = op_.routing.score == RouterScore::kSigmoid;
    Vec peaks = splat(-kInfinity), total{};
    for (int e = 0; e < count_; e += kLanes)
      peaks = max(load_some(logits + e, count_ - e, -kInfinity), peaks);
    const float peak = max_of(peaks);
    for (int e = 0; e < count_; e += kLanes) {
      const Vec x = load_some(logits + e, count_ - e, -kInfinity);
      store(scores_ + e, is_sigmoid ? sigmoid(x) : exp(x - peak));
      total += load(scores_ + e);
    }
    if (is_sigmoid) return;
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

  const Route& op_;
  const int count_;
  float *const scores_, *const ranks_, *const groups_;
};

inline void route(const Route& op, const Context& context) {
  for_rows(context, context.batch.count(op.over), [&](int row, int thread) {
    Carver memory(context, thread);
    float* chosen = op.choices[row];
    const float* listed = op.listed.data ? op.listed[row] : nullptr;
    const bool finite =
        Router(op, memory).route(op.logits[row], listed, chosen, chosen + op.routing.top_k);
    // Another rank's row takes the NaN home, where the next norm finds it.
    if (!finite && op.over == Over::kStep) context.batch.faults[row] = 1;
  });
}

inline Needs route_needs(const Route& op, const Context&, const Limits&) {
  Carver own;
  Router(op, own);
  return {0, own.bytes()};
}

// An assignment is one row's use of one expert; row r's are numbered from r * top_k, best first.
struct Assignments {
  int32_t *experts, *sorted, *sorted_rows, *ends;
  Product* products;

  Assignments(Carver& memory, size_t assignments, size_t expert_count)
      : experts(memory.take<int32_t>(assignments)),
        sorted(memory.take<int32_t>(assignments)),
        sorted_rows(memory.take<int32_t>(assignments)),
        ends(memory.take<int32_t>(expert_count + 2)),
        products(memory.take<Product>(expert_count)) {}

  // Afterwards expert e's assignments end at ends[e], where the next one's begin. Assignments of
  // experts that are not here come last, as those of one expert more.
  void sort(const Experts& op, int assignments) const {
    const int count = op.down.size, top_k = op.choices.width / 2;
    for (int e = 0; e <= count + 1; ++e) ends[e] = 0;
    for (int assignment = 0; assignment < assignments; ++assignment) {
      const float own =
          op.choices[assignment / top_k][assignment % top_k] - static_cast<float>(op.first);
      experts[assignment] =
          0 <= own && own < static_cast<float>(count) ? static_cast<int>(own) : count;
      ++ends[experts[assignment] + 1];
    }
    for (int e = 0; e < count; ++e) ends[e + 1] += ends[e];
    for (int assignment = 0; assignment < assignments; ++assignment) {
      const int at = ends[experts[assignment]]++;
      sorted[at] = assignment;
      sorted_rows[at] = assignment / top_k;
    }
  }
};

inline void experts(const Experts& op, const Context& context) {
  const int rows = context.batch.count(op.over);
  const int total = rows * (op.choices.width / 2), count = op.down.size;
  Carver scratch(context.shared);
  const Assignments assignments(scratch, total, count);
  assignments.sort(op, total);

  const auto apply = [&](List<Matrix> weights, Rows out, Rows x, const int32_t* x_rows,
                         Activation activation, bool shares_rows) {
    Product* const products = assignments.products;
    int used = 0;
    for (int e = 0, first = 0; e < count; first = assignments.ends[e++]) {
      if (assignments.ends[e] == first) continue;
      products[used++] = {weights.data + e,
                          out,
                          x,
                          assignments.ends[e] - first,
                          activation,
                          1,
                          assignments.sorted + first,
                          x_rows + first,
                          false};
      shares_rows &= packs_alike(*products->weight, weights.data[e]);
    }
    Carver rest = scratch;
    if (used && shares_rows) {
      std::byte* packed = pack_rows(x, rows, *products->weight, rest, context);
      for (int i = 0; i < used; ++i) products[i].packed = packed, products[i].gathers = true;
    }
    multiply(products, used, rest, context);
  };
  apply(op.gate_up, op.inner, op.x, assignments.sorted_rows, op.activation, true);
  apply(op.down, op.results, op.inner, assignments.sorted, {}, false);

  const int here = assignments.ends[count - 1];
  for_rows(context, total - here, [&](int at) {
    __builtin_memset(op.results[assignments.sorted[here + at]], 0,
                     op.results.width * sizeof(float));
  });
}

inline Needs experts_needs(const Experts& op, const Context&, const Limits& limits) {
  const size_t assignments = static_cast<size_t>(limits.count(op.over)) * (op.choices.width / 2);
  Carver shared;
  Assignments(shared, assignments, op.down.size);
  return product_needs(shared, assignments, op.down.size, greater(op.x.width, op.inner.width));
}

inline void combine(const Combine& op, const Context& context) {
  const int top_k = op.choices.width / 2;
  for_rows(context, context.batch.count(op.over), [&](int row) {
    const float* weights = op.choices[row] + top_k;
    for (int i = 0; i < op.out.width; i += kLanes) {
      const int left = op.out.width - i;
      Vec sum{};
      for (int k = 0; k < top_k; ++k)
        sum = fma(load_some(op.results[row * top_k + k] + i, left), splat(weights[k]), sum);
      if (op.shared.data) sum += load_some(op.shared[row] + i, left);
      store_some(op.out[row] + i, left, sum);
    }
  });
}

}  // namespace ferrule::FERRULE_ISA
