// The `wanted` largest of `count` floats, by a block of SELECT_THREADS. Ties go to the lower index.
#pragma once

#include "math.h"

struct Threshold {
  u32 key;   // all above it are taken
  int ties;  // and this many that equal it
};

// Calls visit(index, key, inside) for values[first + offset], values[first + STEP + offset] and so on, while
// any offset below STEP is inside. Several are loaded at a time, which the compiler would not dare across an
// atomic.
template <int STEP, class Visit>
INLINE void each_key(const float* values, int first, int end, int offset, Visit visit) {
  constexpr int IN_FLIGHT = 8;
  _Pragma("nounroll") for (; first < end; first += IN_FLIGHT * STEP) {
    float loaded[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      loaded[i] = values[min(first + i * STEP + offset, end - 1)];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      int index = first + i * STEP + offset;
      if (first + i * STEP < end) visit(index, order_key(loaded[i]), index < end);
    }
  }
}

// Fixes the threshold a byte at a time, from a histogram of the values that still match it.
INLINE Threshold find_threshold(const float* values, int count, int wanted) {
  constexpr int BINS = 256, LANE_BINS = BINS / WAVE;
  static SHARED u32 histogram[BINS], lane_totals[WAVE];
  static SHARED Threshold narrowed;
  Threshold threshold = {0, wanted};
  u32 known_bits = 0;
  _Pragma("nounroll") for (int shift = 24; shift >= 0 && threshold.ties; shift -= 8) {
    if (thread_index() < BINS) histogram[thread_index()] = 0;
    sync_shared();
    each_key<SELECT_THREADS>(values, 0, count, thread_index(), [&](int, u32 key, bool inside) LAMBDA {
      if (inside && (key & known_bits) == threshold.key)
        count_in_shared(&histogram[key >> shift & (BINS - 1)]);
    });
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
        u32 key = threshold.key | (u32)bin << shift;
        // If the whole bin is taken, the bytes below do not matter.
        narrowed = above + here == threshold.ties && key ? Threshold{key - 1, 0}
                                                         : Threshold{key, threshold.ties - above};
      }
    }
    sync_shared();
    threshold = {narrowed.key, uniform(narrowed.ties)};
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
  int begin = uniform(wave_index()) * share, end = min(begin + share, count), above = 0, tied = 0;
  each_key<WAVE>(values, begin, end, lane_index(), [&](int, u32 key, bool inside) LAMBDA {
    above += inside && key > threshold.key;
    tied += inside && key == threshold.key;
  });
  above = lanes_sum(above);
  tied = lanes_sum(tied);
  if (lane_index() == 0) {
    wave_above[wave_index()] = above;
    wave_tied[wave_index()] = tied;
  }
  sync_shared();
  above = lanes_sum(lane_index() < wave_index() ? wave_above[lane_index() % WAVES] : 0);
  tied = lanes_sum(lane_index() < wave_index() ? wave_tied[lane_index() % WAVES] : 0);
  each_key<WAVE>(values, begin, end, lane_index(), [&](int i, u32 key, bool inside) LAMBDA {
    bool is_above = inside && key > threshold.key, is_tied = inside && key == threshold.key;
    u32 above_votes = ballot(is_above), tied_votes = ballot(is_tied);
    int tied_before = tied + votes_before(tied_votes);
    if (is_above || (is_tied && tied_before < threshold.ties)) {
      take(above + votes_before(above_votes) + min(tied_before, threshold.ties), i);
    }
    above += __builtin_popcount(above_votes);
    tied += __builtin_popcount(tied_votes);
  });
}
