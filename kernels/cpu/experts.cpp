// Routed and shared experts; gpu/experts.hip has the formula. Pairs are sorted by expert, so that each
// expert is read once.
#include "matmul.h"

namespace {

// Ties go to the lower expert.
void route(const Experts& a, int row) {
  const float* logits = a.logits + row * (a.experts + 1);
  int* choices = a.choices + row * (a.used + 1);
  float* shares = a.shares + row * (a.used + 1);
  for (int expert = 0; expert < a.experts; expert++) {
    int rank = min(expert, a.used);
    for (; rank > 0 && order_key(logits[expert]) > order_key(logits[choices[rank - 1]]); rank--) {
      choices[rank] = choices[rank - 1];
    }
    choices[rank] = expert;
  }
  float total = 0;
  for (int rank = 0; rank < a.used; rank++)
    total += shares[rank] = exponential(logits[choices[rank]] - logits[choices[0]]);
  for (int rank = 0; rank < a.used; rank++)
    shares[rank] = shares[rank] / total * (a.scales ? a.scales[choices[rank]] : 1);
  choices[a.used] = a.experts;
  shares[a.used] = sigmoid(logits[a.experts]);
}

// One expert's run of the sorted pairs.
struct Run {
  int shared, expert, first, count;
};

// Fills `pairs` and `runs`, and returns the number of runs. The shared expert is the longest, so it is first.
int group_by_expert(const Experts& a, int total, int* pairs, Run* runs) {
  int next[MAX_EXPERTS + 1] = {}, run_count = 0;
  for (int pair = 0; pair < total; pair++) next[a.choices[pair]]++;
  for (int expert = a.experts, first = 0; expert >= 0; expert--) {
    int count = next[expert], shared = expert == a.experts;
    if (count && (!shared || has_shared(a))) runs[run_count++] = {shared, shared ? 0 : expert, first, count};
    next[expert] = first;
    first += count;
  }
  for (int pair = 0; pair < total; pair++) pairs[next[a.choices[pair]]++] = pair;
  return run_count;
}

}  // namespace

OP(experts, Experts) {
  int rows = count_of(a.rows), slots = a.used + 1, total = rows * slots, width = a.down[0].outputs;
  const Input* x = quantized(pool, a.x, width, width, rows);
  const Input* router_x = a.router_x == a.x ? x : quantized(pool, a.router_x, width, width, rows);
  project(pool, a.router, router_x, rows, [&](int row, int first, const float* values, int count) {
    __builtin_memcpy(a.logits + row * (a.experts + 1) + first, values, count * sizeof(float));
  });
  each_row(pool, rows, [&](int row) { route(a, row); });
  int* pairs = pool.scratch<int>(total);
  Run runs[MAX_EXPERTS + 1];
  int run_count = group_by_expert(a, total, pairs, runs);

  Input* hidden = inputs_over(pool, a.hidden, a.hidden_stride, a.hidden_stride, total);
  Input *sorted_x = pool.scratch<Input>(total), *sorted_hidden = pool.scratch<Input>(total);
  for (int i = 0; i < total; i++) {
    sorted_x[i] = x[pairs[i] / slots];
    sorted_hidden[i] = hidden[pairs[i]];
  }

  Tasks tasks(a.hidden_stride, 1);
  pool.each(run_count * tasks.count, [&](int task) {
    Run run = runs[task / tasks.count];
    Outputs outputs = tasks[task % tasks.count];
    outputs.count = min(outputs.count, a.gate[run.shared].outputs - outputs.first);
    if (outputs.count <= 0) return;
    swiglu_rows(a.gate[run.shared], a.up[run.shared], a.gelu, run.expert, outputs, sorted_x + run.first,
                run.count, [&](int i) { return sorted_hidden[run.first + i].halves; });
  });
  each_row(pool, total, [&](int pair) { quantize(hidden[pair], a.hidden_stride); });

  float* results = pool.scratch<float>((i64)total * width);
  tasks = Tasks(width, 1);
  pool.each(run_count * tasks.count, [&](int task) {
    Run run = runs[task / tasks.count];
    Outputs outputs = tasks[task % tasks.count];
    multiply_rows(a.down[run.shared], run.expert, outputs, sorted_hidden + run.first, run.count,
                  [&](int i, const float* values) {
                    __builtin_memcpy(results + (i64)pairs[run.first + i] * width + outputs.first, values,
                                     outputs.count * sizeof(float));
                  });
  });
  each_row(pool, rows, [&](int row) {
    float* sums = results + (i64)row * slots * width;
    for (int slot = 0; slot < a.used + has_shared(a); slot++) {
      float share = a.shares[row * slots + slot] * a.scale;
      for (int i = 0; i < width; i++)
        sums[i] = multiply_add(share, sums[slot * width + i], slot ? sums[i] : 0);
    }
    add_to_streams(a.into, row, 0, sums, width);
  });
}
