// Experts, for prefill; experts.hip has the formula. The pairs are listed by expert, and each list is one
// matrix product.
#include "prefill.h"
#include "routing.h"

// Grid: row blocks, output blocks, parts of the inputs.
LEAN_KERNEL(PREFILL_THREADS, 2) experts_router_prefill(Experts a) {
  int rows = count_of(a.rows), inputs = a.router.part[0].inputs, first_row = block_x() * PREFILL_ROWS,
      width = a.experts + 1;
  project_prefill<PREFILL_ROWS>(a.router, block_y(), Groups{0, inputs / GROUP}.part(block_z(), ROUTER_PARTS),
                                rows - first_row, rows_of(a.router_x, inputs, first_row, rows),
                                a.logits + (first_row * ROUTER_PARTS + block_z()) * width,
                                ROUTER_PARTS * width);
}

// A wave per row.
KERNEL(WAVE) experts_route_prefill(Experts a) {
  route(a, block_x());
}

// A block per expert lists its pairs. Their order varies, and no result depends on it.
KERNEL(PLAIN_THREADS) experts_group_prefill(Experts a) {
  static SHARED u32 count;
  int rows = count_of(a.rows), expert = block_x();
  if (thread_index() == 0) count = 0;
  sync_shared();
  _Pragma("unroll 4") for (int pair = thread_index(); pair < rows * (a.used + 1); pair += PLAIN_THREADS) {
    if (a.choices[pair] == expert) a.members[expert * rows + count_in_shared(&count)] = pair;
  }
  sync_shared();
  if (thread_index() == 0) a.counts[expert] = count;
}

// Grid: output blocks, by EXPERT_ROW_BLOCKS that stride over an expert's pairs, by experts. The shared expert
// has the most pairs, so it goes first. Calls work(shared, expert, pairs, count).
template <class Work>
INLINE void each_member_block(const Experts& a, Work work) {
  static SHARED int pairs[PREFILL_ROWS];
  int rows = count_of(a.rows), list = a.experts - block_z(), shared = block_z() == 0, count = a.counts[list];
  for (int first = block_y() * PREFILL_ROWS; first < count; first += EXPERT_ROW_BLOCKS * PREFILL_ROWS) {
    if (thread_index() < PREFILL_ROWS)
      pairs[thread_index()] = a.members[list * rows + min(first + thread_index(), count - 1)];
    sync_shared();
    work(shared, shared ? 0 : list, pairs, count - first);
    sync_shared();
  }
}

LEAN_KERNEL(PREFILL_THREADS, 2) experts_up_prefill(Experts a) {
  static SHARED int starts[PREFILL_ROWS];
  each_member_block(a, [&](int shared, int expert, const int* pairs, int count) LAMBDA {
    Matrix gate = matrix_of(a, GATE, shared, expert), up = matrix_of(a, UP, shared, expert);
    if (block_x() * PREFILL_OUTPUTS >= gate.outputs) return;
    if (thread_index() < PREFILL_ROWS)
      starts[thread_index()] = pairs[thread_index()] / (a.used + 1) * gate.inputs;
    sync_shared();
    swiglu_block(
        gate, up, a.gelu, expert, block_x() * PREFILL_OUTPUTS, count,
        [&](int i, int column) LAMBDA { return eight_halves(a.x + starts[i] + column); },
        [&](int i) LAMBDA { return a.hidden + (i64)pairs[i] * a.hidden_stride; });
  });
}

LEAN_KERNEL(PREFILL_THREADS, 3) experts_down_prefill(Experts a) {
  each_member_block(a, [&](int shared, int expert, const int* pairs, int count) LAMBDA {
    Matrix down = matrix_of(a, DOWN, shared, expert);
    auto hidden = [&](int i, int column)
                      LAMBDA { return eight_halves(a.hidden + (i64)pairs[i] * a.hidden_stride + column); };
    PrefillProduct<PREFILL_ROWS> product(down, expert, block_x() * PREFILL_OUTPUTS, all_groups(down), count,
                                         hidden);
    UNROLL for (int i = 0; i < product.COUNT; i++) {
      int output = block_x() * PREFILL_OUTPUTS + product.output(i);
      if (product.row(i) < count && output < down.outputs)
        a.results[(i64)pairs[product.row(i)] * down.outputs + output] =
            to_half(product[i] * (1.0f / HEADROOM));
    }
  });
}

// Grid: output blocks by rows.
KERNEL(PLAIN_THREADS) experts_sum_prefill(Experts a) {
  int width = a.down[0].outputs, row = block_y(), output = block_x() * PLAIN_THREADS + thread_index();
  if (output >= width) return;
  float sum = 0;
  int first = row * (a.used + 1), end = first + a.used + has_shared(a);
  _Pragma("unroll 4") for (int pair = first; pair < end; pair++) {
    sum = fma(a.shares[pair], (float)a.results[(i64)pair * width + output], sum);
  }
  add_to_streams(a.into, row, output, sum * HEADROOM);
}
