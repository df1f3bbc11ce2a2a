// Routing for prefill: each row's experts, and then each expert's list of pairs.
#include "prefill.h"
#include "routing.h"

// Grid: row blocks, output blocks, parts of the inputs.
PREFILL_KERNEL(PREFILL_THREADS) experts_router_prefill(Experts a) {
  int inputs = a.router.part[0].inputs, first = block_x() * BLOCK_ROWS, width = a.experts + 1;
  Projection logits(a.router, block_y(), Groups{0, inputs / GROUP}.part(block_z(), ROUTER_PARTS),
                    count_of(a.rows) - first, rows_from(a.router_x, inputs, first));
  logits.aligned &= width % LANE_OUTPUTS == 0;
  logits.store(rows_from(a.logits + block_z() * width, ROUTER_PARTS * width, first));
}

// A wave per row.
KERNEL(WAVE) experts_route_prefill(Experts a) {
  const float* own = a.logits + (i64)block_x() * ROUTER_PARTS * (a.experts + 1);
  auto logit = [&](int expert) LAMBDA {
    float sum = 0;
    UNROLL for (int part = 0; part < ROUTER_PARTS; part++)
      sum += own[(u32)(part * (a.experts + 1) + min(expert, last_logit(a)))];
    return sum;
  };
  auto logits = [&]<int COUNT>(int first, float (&values)[COUNT]) LAMBDA {
    UNROLL for (int i = 0; i < COUNT; i++)
      values[i] = logit(first + i * WAVE);
  };
  route(a, block_x(), logits, [&]() LAMBDA { return logit(a.experts); });
}

// A block per expert lists its pairs. Their order varies, and no result depends on it.
KERNEL(PLAIN_THREADS) experts_group_prefill(Experts a) {
  static SHARED u32 count;
  constexpr int IN_FLIGHT = 8;
  int rows = count_of(a.rows), pairs = rows * (a.used + 1), expert = block_x();
  if (thread_index() == 0) count = 0;
  sync_shared();
  _Pragma("nounroll") for (int first = thread_index(); first < pairs; first += IN_FLIGHT * PLAIN_THREADS) {
    int choices[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      choices[i] = a.choices[min(first + i * PLAIN_THREADS, pairs - 1)];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      int pair = first + i * PLAIN_THREADS;
      if (choices[i] == expert && pair < pairs) a.members[expert * rows + count_in_shared(&count)] = pair;
    }
  }
  sync_shared();
  if (thread_index() == 0) a.counts[expert] = count;
}
