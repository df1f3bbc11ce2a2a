// What the ops of a vision tower compute for one value, for the CPU and GPU kernels alike.
#pragma once

#include "common.h"

INLINE int patch_count(const PatchGrid& grid) { return grid.height * grid.width; }

struct Patch {
  u32 y, x;

  INLINE Patch(const PatchGrid& grid, u32 row) {
    u32 merge = grid.merge, square = row / (merge * merge), inside = row % (merge * merge),
        across = (u32)grid.width / merge;
    y = square / across * merge + inside / merge, x = square % across * merge + inside % merge;
  }
};

// The three channels of a patch's pixel number `at`.
INLINE void read_pixel(const Patches& a, i64 row, Patch patch, u32 at) {
  u32 side = a.side;
  const u8* pixel =
      a.pixels + (((i64)(patch.y * side + at / side) * a.grid.width + patch.x) * side + at % side) * 3;
  UNROLL for (int channel = 0; channel < 3; channel++)
    a.y[(row * 3 + channel) * side * side + at] = pixel[channel] * a.scale[channel] + a.shift[channel];
}

// The rows of the table that make a patch's place, with their weights.
struct Place {
  u32 rows[4];
  float weights[4];

  INLINE Place(const Places& a, Patch patch) {
    // Corners meet corners. In integers, a grid of the table's own size takes its rows exactly.
    u32 last = a.side - 1, down = max(a.grid.height - 1, 1), across = max(a.grid.width - 1, 1);
    u32 top = patch.y * last / down, left = patch.x * last / across;
    float lower = (float)(patch.y * last % down) / down, right = (float)(patch.x * last % across) / across;
    UNROLL for (u32 i = 0; i < 4; i++) {
      rows[i] = min(top + i / 2, last) * a.side + min(left + i % 2, last);
      weights[i] = (i / 2 ? lower : 1 - lower) * (i % 2 ? right : 1 - right);
      if (a.by_axis) rows[i] = i % 2 ? a.side + patch.y : patch.x, weights[i] = i < 2;
    }
  }

  INLINE float at(const Places& a, int column) const {
    float sum = 0;
    UNROLL for (int i = 0; i < 4; i++)
      sum += weights[i] * a.table[(i64)rows[i] * a.width + column];
    return sum;
  }
};

INLINE void sum_rows(const SumRows& a, i64 row, int column) {
  float sum = 0;
  for (int i = 0; i < a.count; i++) sum += a.x[(row * a.count + i) * a.width + column];
  a.y[row * a.width + column] = a.offset ? (sum * a.gain - a.offset[column]) * a.scale[column] : sum * a.gain;
}

// How two quarters of a head turn together. Each head has two such pairs.
struct QuarterTurn {
  const float* angles;
  int first, second;  // where the quarters start

  INLINE QuarterTurn(const PatchAttention& a, Patch patch, int pair) {
    int quarter = a.size / 4;
    bool by_x = pair != a.turns_halves;
    angles = a.angles + (by_x ? patch.x : patch.y) * 2 * quarter;
    first = (pair << a.turns_halves) * quarter, second = first + (2 - a.turns_halves) * quarter;
  }

  INLINE void operator()(float* head, int i) const {
    float x = head[first + i], y = head[second + i], cosine = angles[2 * i], sine = angles[2 * i + 1];
    head[first + i] = x * cosine - y * sine, head[second + i] = x * sine + y * cosine;
  }
};
