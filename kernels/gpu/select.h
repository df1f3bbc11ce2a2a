// The `wanted` largest of `count` floats, by a block of SELECT_THREADS. Ties go to the lower index.
#pragma once

#include "math.h"

struct Threshold {
  u32 key;   // of the smallest value that is taken
  int ties;  // how many with that key are taken
};

// Fixes the threshold a byte at a time, from a histogram of the values that still match it.
INLINE Threshold find_threshold(const float* values, int count, int wanted) {
  constexpr int BINS = 256, LANE_BINS = BINS / WAVE;
  static SHARED u32 histogram[BINS], lane_totals[WAVE];
  static SHARED Threshold narrowed;
  Threshold threshold = {0, wanted};
  u32 known_bits = 0;
  _Pragma("nounroll") for (int shift = 24; shift >= 0; shift -= 8) {
    if (thread_index() < BINS) histogram[thread_index()] = 0;
    sync_shared();
    _Pragma("unroll 4") for (int i = thread_index(); i < count; i += SELECT_THREADS) {
      u32 key = order_key(values[i]);
      if ((key & known_bits) == threshold.key) count_in_shared(&histogram[key >> shift & (BINS - 1)]);
    }
    sync_shared();
    int bin = thread_index() % BINS, here = histogram[bin], run_total = lanes_sum<LANE_BINS>(here);
    if (thread_index() < BINS && bin % LANE_BINS == 0) lane_totals[bin / LANE_BINS] = run_total;
    sync_shared();
    if (thread_index() < BINS) {
      int above = 0;
      UNROLL for (int run = 0; run < WAVE; run++)
        above += run > bin / LANE_BINS ? lane_totals[run] : 0;
      UNROLL for (int i = 0; i < LANE_BINS; i++)
        above += i > bin % LANE_BINS ? histogram[bin / LANE_BINS * LANE_BINS + i] : 0;
      if (above < threshold.ties && threshold.ties <= above + here) {
        narrowed = {threshold.key | (u32)bin << shift, threshold.ties - above};
      }
    }
    sync_shared();
    threshold = narrowed;
    known_bits |= (BINS - 1u) << shift;
  }
  return threshold;
}

// Calls take(slot, index) for each, with slots in index order.
template <class Take>
INLINE void select_largest(const float* values, int count, int wanted, Take take) {
  constexpr int WAVES = SELECT_THREADS / WAVE;
  static SHARED int wave_above[WAVES], wave_tied[WAVES];
  Threshold threshold = find_threshold(values, count, wanted);
  int share = divide_up(count, SELECT_THREADS) * WAVE;
  int begin = wave_index() * share, end = min(begin + share, count), above = 0, tied = 0;
  _Pragma("unroll 4") for (int i = begin + lane_index(); i < end; i += WAVE) {
    above += order_key(values[i]) > threshold.key;
    tied += order_key(values[i]) == threshold.key;
  }
  above = lanes_sum(above);
  tied = lanes_sum(tied);
  if (lane_index() == 0) {
    wave_above[wave_index()] = above;
    wave_tied[wave_index()] = tied;
  }
  sync_shared();
  above = lanes_sum(lane_index() < wave_index() ? wave_above[lane_index() % WAVES] : 0);
  tied = lanes_sum(lane_index() < wave_index() ? wave_tied[lane_index() % WAVES] : 0);
  for (int first = begin; first < end; first += WAVE) {
    int i = first + lane_index();
    u32 key = order_key(values[min(i, end - 1)]);
    bool is_above = i < end && key > threshold.key, is_tied = i < end && key == threshold.key;
    u32 above_votes = ballot(is_above), tied_votes = ballot(is_tied);
    int tied_before = tied + votes_before(tied_votes);
    if (is_above || (is_tied && tied_before < threshold.ties)) {
      take(above + votes_before(above_votes) + min(tied_before, threshold.ties), i);
    }
    above += __builtin_popcount(above_votes);
    tied += __builtin_popcount(tied_votes);
  }
}
