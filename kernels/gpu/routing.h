// Top-k routing of one row by one wave. Ties go to the lower expert.
#pragma once

#include "math.h"

// Lane r gets the expert of rank r.
template <int PER_LANE>
INLINE int rank_experts(const float* logits, int experts, int used) {
  u32 keys[PER_LANE];
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    int expert = i * WAVE + lane_index();
    u32 key = order_key(logits[min(expert, experts - 1)]);
    keys[i] = expert < experts ? key : 0;
  }
  int mine = 0;
  _Pragma("nounroll") for (int rank = 0; rank < used; rank++) {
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

// Lane r gets the expert in slot r: the ranked ones, then the shared expert, numbered `experts`.
INLINE int choose_expert(const Experts& a, int row) {
  const float* logits = a.logits + row * (a.experts + 1);
  int ranked = a.experts <= 4 * WAVE    ? rank_experts<4>(logits, a.experts, a.used)
               : a.experts <= 16 * WAVE ? rank_experts<16>(logits, a.experts, a.used)
                                        : rank_experts<MAX_EXPERTS / WAVE>(logits, a.experts, a.used);
  return lane_index() < a.used ? ranked : a.experts;
}

// A softmax over the chosen experts alone equals the full one, renormalised.
INLINE void record_choice(const Experts& a, int row, int expert) {
  float logit = a.logits[row * (a.experts + 1) + expert];
  bool routed = lane_index() < a.used;
  float largest = lanes_max(routed ? logit : -INFINITE);
  float weight = routed ? exp(logit - largest) : 0;
  float share = weight * reciprocal(lanes_sum(weight));
  if (lane_index() > a.used) return;
  a.choices[row * (a.used + 1) + lane_index()] = expert;
  a.shares[row * (a.used + 1) + lane_index()] = routed ? share : sigmoid(logit);
}
