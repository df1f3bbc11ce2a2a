// The `wanted` largest of `count` floats. Ties go to the lower index.
#pragma once

#include "../common.h"

// Writes their indices in ascending order. `heap` is room for `wanted` keys.
inline void select_largest(const float* values, int count, int wanted, u32* heap, int* indices) {
  // A heap of the best keys so far, smallest on top, ends with the threshold there.
  __builtin_memset(heap, 0, wanted * sizeof(u32));
  for (int i = 0; i < count; i++) {
    u32 key = order_key(values[i]);
    if (key <= heap[0]) continue;
    int at = 0;
    for (int child = 1; child < wanted; at = child, child = 2 * at + 1) {
      child += child + 1 < wanted && heap[child + 1] < heap[child];
      if (heap[child] >= key) break;
      heap[at] = heap[child];
    }
    heap[at] = key;
  }
  u32 threshold = heap[0];
  int ties = 0;
  for (int i = 0; i < wanted; i++) ties += heap[i] == threshold;
  for (int i = 0; i < count; i++) {
    u32 key = order_key(values[i]);
    if (key > threshold || (key == threshold && ties-- > 0)) *indices++ = i;
  }
}
