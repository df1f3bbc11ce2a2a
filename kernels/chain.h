// The draw between two steps of a chain of drafts, for the CPU and GPU kernels alike.
//
// It follows sampling.py, so that the host, given the same logits and random number, nearly always draws the
// same token. Where rounding makes them differ, later drafts are only worse: the host's draw is the one sent.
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

template <class Exponential>
INLINE int drawn_candidate(const ChainStep& a, const float* logits, Exponential exponential) {
  const Chain& chain = *a.chain;
  float best = logits[0], weights[DRAFT_CANDIDATES], total = 0, kept = 0;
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
  float before[DRAFT_CANDIDATES] = {};
  UNROLL for (int i = 0; i < DRAFT_CANDIDATES; i++) {
    UNROLL for (int j = 0; j < DRAFT_CANDIDATES; j++)
      before[i] += ranks[j] < ranks[i] ? weights[j] : 0;
    if (!ranks[i] || before[i] < chain.top_p * total) kept += weights[i];
  }
  float point = chain.randoms[a.step] * kept;
  UNROLL for (int i = 0; i < DRAFT_CANDIDATES; i++) {
    if (before[i] <= point && point < before[i] + weights[i]) drawn = i;
  }
  return drawn;
}
