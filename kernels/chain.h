// The draw between two steps of a chain of drafts, for the CPU and GPU kernels alike.
//
// It follows sampling.py, so that the host, given the same logits and key, nearly always draws the same
// token. Where rounding makes them differ, later drafts are only worse: the host's draw is the one sent.
#pragma once

#include "common.h"

static_assert(CHAIN_CANDIDATES == DECODE_ROWS * DRAFT_CANDIDATES);

// The candidate's penalised logit, given how often its token is in the penalty window.
INLINE float chain_logit(const ChainStep& a, int candidate, int times) {
  float logit = a.logits[candidate];
  return times ? penalized(*a.chain, logit, times) : logit;
}

INLINE int history_end(const ChainStep& a) { return a.chain->known + a.step; }
INLINE int history_begin(const ChainStep& a) { return max(history_end(a) - a.chain->window, 0); }

// A token's uniform number under a key: SplitMix64's output, to a float's digits.
INLINE float token_uniform(u64 key, int token) {
  u64 x = key + token * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return ((int)(x >> 41) + 0.5f) / (1 << 23);
}

// `waits` are -log of each candidate's uniform number, in any base.
template <class Exponential>
INLINE int drawn_candidate(const ChainStep& a, const float* logits, const float* waits,
                           Exponential exponential) {
  const Chain& chain = *a.chain;
  float best = logits[0], weights[DRAFT_CANDIDATES], total = 0;
  int ranks[DRAFT_CANDIDATES] = {}, drawn = 0;
  UNROLL for (int i = 0; i < DRAFT_CANDIDATES; i++)
    best = max(best, logits[i]);
  UNROLL for (int i = 0; i < DRAFT_CANDIDATES; i++) {
    UNROLL for (int j = 0; j < DRAFT_CANDIDATES; j++)
      ranks[i] += logits[j] > logits[i] || (logits[j] == logits[i] && j < i);
    weights[i] = exponential((logits[i] - best) * chain.inverse_temperature);
    if (ranks[i] >= chain.top_k || weights[i] < chain.min_p) weights[i] = 0;
    total += weights[i];
  }
  float drawn_weight = 0, drawn_wait = 1;
  UNROLL for (int i = 0; i < DRAFT_CANDIDATES; i++) {
    float before = 0;
    UNROLL for (int j = 0; j < DRAFT_CANDIDATES; j++)
      before += ranks[j] < ranks[i] ? weights[j] : 0;
    bool kept = !ranks[i] || before < chain.top_p * total;
    if (kept && weights[i] * drawn_wait > drawn_weight * waits[i])
      drawn = i, drawn_weight = weights[i], drawn_wait = waits[i];
  }
  return drawn;
}
