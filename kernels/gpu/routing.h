// Top-k routing of one row by one wave, with ties to the lower expert, and where a chosen expert lies.
#pragma once

#include "math.h"

struct Choice {
  int expert;
  float logit;
};

// Lane r gets the choice of rank r. `logits(first, values)` fills `values` with those of the experts `first`,
// `first` + WAVE and so on. One past the last expert may be anything.
template <int PER_LANE, class Logits>
INLINE Choice rank_experts(const Experts& a, Logits logits) {
  constexpr int TOGETHER = 4;
  u32 keys[PER_LANE];
  UNROLL for (int first = 0; first < PER_LANE; first += TOGETHER) {
    float values[TOGETHER];
    logits(first * WAVE + lane_index(), values);
    UNROLL for (int i = 0; i < TOGETHER; i++)
      keys[first + i] = from_here(order_key(values[i]) * ((first + i) * WAVE + lane_index() < a.experts));
    issue_loads();  // or so many would be in flight that they spill
  }
  u32 my_key = 0;
  int mine = 0;
  _Pragma("nounroll") for (int rank = 0; rank < a.used; rank++) {
    u32 best = keys[0];
    int at = 0;
    UNROLL for (int i = 1; i < PER_LANE; i++) {
      at = keys[i] > best ? i : at;
      best = max(best, keys[i]);
    }
    u32 largest = wave_largest(best);
    int winner = ~wave_largest(best == largest ? ~(u32)(at * WAVE + lane_index()) : 0);
    UNROLL for (int i = 0; i < PER_LANE; i++)
      keys[i] = i * WAVE + lane_index() == winner ? 0 : keys[i];
    if (lane_index() == rank) mine = winner, my_key = largest;
  }
  return {mine, from_order_key(my_key)};
}

// The router's last output, which is the shared expert's gate if there is one.
INLINE int last_logit(const Experts& a) { return a.router.outputs - 1; }

// Writes the row's choices and shares. Lane r returns the expert in slot r: the ranked ones, then the shared
// expert, numbered `experts`. `shared_gate()` is called last.
template <class Logits, class Gate>
INLINE int route(const Experts& a, int row, Logits logits, Gate shared_gate) {
  Choice ranked = a.experts <= 4 * WAVE    ? rank_experts<4>(a, logits)
                  : a.experts <= 16 * WAVE ? rank_experts<16>(a, logits)
                                           : rank_experts<MAX_EXPERTS / WAVE>(a, logits);
  bool routed = lane_index() < a.used;
  // A softmax over the chosen experts alone equals the full one, renormalised.
  float logit = routed ? ranked.logit : -INFINITE;
  float weight = exp(logit - lanes_max(logit)), share = weight * reciprocal(lanes_sum(weight));
  if (a.scales) share *= a.scales[ranked.expert];
  int expert = routed ? ranked.expert : a.experts;
  float gate = has_shared(a) ? sigmoid(shared_gate()) : 0;
  if (lane_index() <= a.used) {
    a.choices[row * (a.used + 1) + lane_index()] = expert;
    a.shares[row * (a.used + 1) + lane_index()] = routed ? share : gate;
  }
  return expert;
}

enum ExpertMatrix { GATE, UP, DOWN, EXPERT_MATRICES };

// A chosen expert's matrix, moved to where the cache has put that expert.
INLINE Matrix matrix_of(const Experts& a, ExpertMatrix which, int shared, int expert) {
  Matrix w = (which == GATE ? a.gate : which == UP ? a.up : a.down)[shared];
  if (a.shifts && !shared) w.data += a.shifts[expert * EXPERT_MATRICES + which];
  return w;
}
