// The `wanted` largest of `count` floats. Ties go to the lower index.
#pragma once

#include "simd.h"

// Calls visit(i) for each value that is not below `floor()`, and perhaps for some of its neighbours.
template <class Floor, class Visit>
INLINE void each_not_below(const float* values, int count, Floor floor, Visit visit) {
  constexpr int RUN = 32;
  for (int first = 0; first < count; first += RUN) {
    if (first + RUN <= count && __builtin_reduce_and(load<Vector<float, RUN>>(values + first) < floor()))
      continue;
    for (int i = first; i < min(first + RUN, count); i++) visit(i);
  }
}

// The inverse of order_key. The lowest and highest keys give NaNs, which no value is below.
INLINE float value_of_key(u32 key) { return bits<float>(key >> 31 ? key ^ 1u << 31 : ~key); }

// Writes their indices in ascending order. `heap` is room for `wanted` keys.
inline void select_largest(const float* values, int count, int wanted, u32* heap, int* indices) {
  // A heap of the best keys so far, smallest on top, ends with the threshold there.
  __builtin_memset(heap, 0, wanted * sizeof(u32));
  auto floor = [&] { return value_of_key(heap[0]); };
  each_not_below(values, count, floor, [&](int i) {
    u32 key = order_key(values[i]);
    if (key <= heap[0]) return;
    int at = 0;
    for (int child = 1; child < wanted; at = child, child = 2 * at + 1) {
      child += child + 1 < wanted && heap[child + 1] < heap[child];
      if (heap[child] >= key) break;
      heap[at] = heap[child];
    }
    heap[at] = key;
  });
  u32 threshold = heap[0];
  int ties = 0;
  for (int i = 0; i < wanted; i++) ties += heap[i] == threshold;
  each_not_below(values, count, floor, [&](int i) {
    u32 key = order_key(values[i]);
    if (key > threshold || (key == threshold && ties-- > 0)) *indices++ = i;
  });
}
