// What the ops on packed texts compute for one value, for the CPU and GPU kernels alike.
#pragma once

#include "common.h"

INLINE int group_rows(const TextGroup& group) { return min(group.length - group.position, GROUP); }

// The pass's row for one of a group's. Those past the text's end repeat its last.
INLINE i64 row_in_pass(const TextGroup& group, int row) {
  return group.text_row + min(group.position + row, group.length - 1);
}

INLINE void add_place(const TextPlaces& a, const TextGroup& group, int row, int column) {
  i64 position = group.position + row;
  a.x[(group.text_row + position) * a.width + column] +=
      a.positions[position * a.width + column] + a.sides[(position >= group.second) * a.width + column];
}

// The rows that a text's own is the mean of.
struct PooledRows {
  const half* first;
  int count;

  INLINE PooledRows(const TextPooling& a, const TextGroup& group)
      : first(a.x + (i64)(group.text_row + (a.kind == LAST_POOLING ? group.length - 1 : 0)) * a.width),
        count(a.kind == MEAN_POOLING ? group.length : 1) {}
};

// One of the heads of a projected row: the queries', then the keys', then the values'.
struct TextHead {
  bool is_query, is_value;
  const float* norm;

  INLINE TextHead(const TextAttention& a, int head)
      : is_query(head < a.heads),
        is_value(head >= a.heads + a.kv_heads),
        norm(is_query   ? a.norm[0]
             : is_value ? nullptr
                        : a.norm[1]) {}
};

INLINE void turn_pair(const TextAttention& a, i64 position, float* head, int pair) {
  int first = pair << a.rope_adjacent, second = first + (a.rope_adjacent ? 1 : a.rope_pairs);
  const float* angles = a.angles + position * a.angle_stride + 2 * pair;
  float x = head[first], y = head[second];
  head[first] = x * angles[0] - y * angles[1], head[second] = x * angles[1] + y * angles[0];
}

// A group's head in the scratch: GROUP rows of `size`, or those transposed.
template <class T>
INLINE T* split_head(const TextAttention& a, T* split, i64 group, int head) {
  return split + (group * (a.heads + 2 * a.kv_heads) + head) * GROUP * a.size;
}

// The head of the keys that a head of the queries reads. Its values are `kv_heads` further on.
INLINE int key_head(const TextAttention& a, u32 head) { return a.heads + head / ((u32)a.heads / a.kv_heads); }
