// Top-k routing of one row by one wave, with ties to the lower expert, and where a chosen expert lies.
#pragma once

#include "math.h"

// That of expert `first` + `more`. With `more` a constant, all of a lane's loads share their addresses.
INLINE float router_logit(const Experts& a, int row, int first, int more = 0) {
  float logit = 0;
  UNROLL for (int part = 0; part < ROUTER_PARTS; part++)
    logit += (a.logits + (u32)((row * ROUTER_PARTS + part) * (a.experts + 1) + first))[more];
  return logit;
}

// Lane r gets the expert of rank r.
template <int PER_LANE>
INLINE int rank_experts(const Experts& a, int row) {
  constexpr int TOGETHER = PER_LANE > 16 ? 4 : 8;
  u32 keys[PER_LANE];
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    int expert = i * WAVE + lane_index();
    keys[i] = order_key(router_logit(a, row, lane_index(), i * WAVE)) * (expert < a.experts);
    if (i % TOGETHER < TOGETHER - 1) continue;
    UNROLL for (int done = i + 1 - TOGETHER; done <= i; done++)
      keys[done] = from_here(keys[done]);
    issue_loads();  // or so many would be in flight that they spill
  }
  int mine = 0;
  _Pragma("nounroll") for (int rank = 0; rank < a.used; rank++) {
    u32 best = keys[0];
    int at = 0;
    UNROLL for (int i = 1; i < PER_LANE; i++) {
      at = keys[i] > best ? i : at;
      best = max(best, keys[i]);
    }
    bool leads = best == wave_largest(best);
    int winner = ~wave_largest(leads ? ~(u32)(at * WAVE + lane_index()) : 0);
    UNROLL for (int i = 0; i < PER_LANE; i++)
      keys[i] = i * WAVE + lane_index() == winner ? 0 : keys[i];
    if (lane_index() == rank) mine = winner;
  }
  return mine;
}

// Writes the row's choices and shares. Lane r returns the expert in slot r: the ranked ones, then the shared
// expert, numbered `experts`.
INLINE int route(const Experts& a, int row) {
  float shared_gate = router_logit(a, row, a.experts);
  int ranked = a.experts <= 4 * WAVE    ? rank_experts<4>(a, row)
               : a.experts <= 16 * WAVE ? rank_experts<16>(a, row)
                                        : rank_experts<MAX_EXPERTS / WAVE>(a, row);
  bool routed = lane_index() < a.used;
  // A softmax over the chosen experts alone equals the full one, renormalised.
  float logit = routed ? router_logit(a, row, ranked) : -INFINITE;
  float weight = exp(logit - lanes_max(logit)), share = weight * reciprocal(lanes_sum(weight));
  if (a.scales) share *= a.scales[ranked];
  int expert = routed ? ranked : a.experts;
  if (lane_index() <= a.used) {
    a.choices[row * (a.used + 1) + lane_index()] = expert;
    a.shares[row * (a.used + 1) + lane_index()] = routed ? share : has_shared(a) ? sigmoid(shared_gate) : 0;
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
