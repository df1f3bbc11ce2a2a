// Matrix products for many rows. A block owns PREFILL_OUTPUTS outputs of ROWS rows, and each wave a share of
// the outputs. The block stages the inputs in shared memory, and fetches one stage while it multiplies the
// last.
#pragma once

#include "widening.h"

constexpr int WAVE_OUTPUTS = PREFILL_OUTPUTS / (PREFILL_THREADS / WAVE);

INLINE int wave_output() { return wave_index() * WAVE_OUTPUTS; }

template <int ROWS>
struct PrefillProduct {
  static constexpr int TILES = WAVE_OUTPUTS / TILE, STEPS = ROWS / TILE, STEP_SUMS = TILE * TILE / WAVE;
  static constexpr int COUNT = TILES * STEPS * STEP_SUMS;
  // Wide fragments leave registers for only one group ahead.
  static constexpr int STAGE_GROUPS = LANE_PIECES < 4 ? 2 : 1, ROW_PIECES = STAGE_GROUPS * GROUP / PIECE;
  static constexpr int THREAD_PIECES = ROWS * ROW_PIECES / PREFILL_THREADS;
  static constexpr int STRIDE = STAGE_GROUPS * GROUP + ROW_PADDING;

  float8 sums[TILES][STEPS] = {};

  // This lane's sum `i`, and its place in the block's rectangle.
  INLINE float operator[](int i) const {
    return sums[i / STEP_SUMS / STEPS][i / STEP_SUMS % STEPS][i % STEP_SUMS];
  }
  static INLINE int row(int i) { return i / STEP_SUMS % STEPS * TILE + sum_row(i % STEP_SUMS); }
  static INLINE int output(int i) {
    return wave_output() + i / STEP_SUMS / STEPS * TILE + sum_output(i % STEP_SUMS);
  }

  static INLINE half* stage(int parity) {
    static SHARED half stages[2][ROWS * STRIDE];
    return stages[parity];
  }

  // Every thread of the block must take part. Sums past `rows` or past the matrix mean nothing.
  template <class Input>
  INLINE PrefillProduct(const Matrix& w, int expert, int first_output, Groups groups, int rows, Input input) {
    const u8* tiles[TILES];
    UNROLL for (int t = 0; t < TILES; t++) {
      tiles[t] = tile_start(w, expert, min(first_output + uniform(wave_output()) + t * TILE, w.outputs - 1));
    }
    with_format(w.format, [&]<class Format>(Format) LAMBDA { run<Format>(tiles, groups, rows, input); });
    sync_shared();
  }

  template <class Format, class Input>
  INLINE void run(const u8* const (&tiles)[TILES], Groups groups, int rows, Input input) {
    groups = groups.in_whole(BUNDLE<Format>);
    if (groups.begin >= groups.end) return;
    // Group `g` of a stage, or one inside the range if it is past the end.
    auto within = [&](int stage, int g) LAMBDA {
      if (BUNDLE<Format> > 1) return (min(stage, groups.end - 1) & -STAGE_GROUPS) + g;
      return min(stage + g, groups.end - 1);
    };
    constexpr int ROW_STEP = PREFILL_THREADS / ROW_PIECES;
    int lane = lane_for_format();
    int my_row = thread_index() / ROW_PIECES, my_column = thread_index() % ROW_PIECES * PIECE;
    // A bundle's steps are loaded together. Others go one by one, since the last may be past the end.
    constexpr int TOGETHER = BUNDLE<Format> > 1 ? STAGE_GROUPS : 1;
    PackedWeights<Format, TOGETHER, false> packed[STAGE_GROUPS / TOGETHER][TILES];
    half8 fetched[THREAD_PIECES];
    auto fetch = [&](int group) LAMBDA {
      int column = column_of<Format>(within(group, my_column / GROUP), my_column % GROUP / PIECE);
      UNROLL for (int i = 0; i < THREAD_PIECES; i++)
        fetched[i] = input(my_row + i * ROW_STEP, column);
      UNROLL for (int g = 0; g < STAGE_GROUPS; g += TOGETHER) {
        UNROLL for (int t = 0; t < TILES; t++)
          packed[g][t].load(tiles[t], within(group, g), lane);
      }
    };
    fetch(groups.begin);
    _Pragma("nounroll") for (int group = groups.begin, parity = 0; group < groups.end;
                             group += STAGE_GROUPS, parity ^= 1) {
      bool past_end = group + my_column / GROUP >= groups.end;
      UNROLL for (int i = 0; i < THREAD_PIECES; i++) {
        *(half8*)(stage(parity) + (my_row + i * ROW_STEP) * STRIDE + my_column) = past_end ? 0 : fetched[i];
      }
      WeightFragment w[STAGE_GROUPS][TILES];
      UNROLL for (int i = 0; i < STAGE_GROUPS * TILES; i++) {
        int g = i / TILES, step = g % TOGETHER;
        w[g][i % TILES] = packed[g - step][i % TILES].widened(within(group, g - step), step, lane);
      }
      fetch(group + STAGE_GROUPS);
      sync_shared();
      multiply(w, stage(parity), rows);
    }
  }

  INLINE void multiply(const WeightFragment (&w)[STAGE_GROUPS][TILES], const half* staged, int rows) {
    UNROLL for (int step = 0; step < STEPS; step++) {
      if (step * TILE >= rows) continue;
      UNROLL for (int g = 0; g < STAGE_GROUPS; g++) {
        auto x = load_inputs<TILE>(step * TILE, g * GROUP, [&](int row, int column) LAMBDA {
          return eight_halves(staged + row * STRIDE + column);
        });
        UNROLL for (int t = 0; t < TILES; t++)
          matrix_step(sums[t][step], w[g][t], x);
      }
    }
  }
};

// One block's share of weights * input over `groups`, stored at y[row * stride + column]. Columns count
// across all segments.
template <int ROWS, class Input>
INLINE void project_prefill(const Segments& weights, int block, Groups groups, int rows, Input input,
                            float* y, int stride) {
  Segment<PREFILL_OUTPUTS> segment(weights, block);
  Matrix w = weights.part[segment.index];
  PrefillProduct<ROWS> product(w, 0, segment.first_output, groups, rows, input);
  UNROLL for (int i = 0; i < product.COUNT; i++) {
    int row = product.row(i), output = segment.first_output + product.output(i);
    if (row < rows && output < w.outputs) y[row * stride + segment.column + output] = product[i];
  }
}

// target(row)[output] = silu(gate x) * (up x) for one block's outputs.
template <class Input, class Target>
INLINE void swiglu_block(const Matrix& gate, const Matrix& up, bool gelu, int expert, int first_output,
                         int rows, Input input, Target target) {
  using Product = PrefillProduct<PREFILL_ROWS>;
  // Each thread's own, kept out of the registers that the second product needs.
  static SHARED half gates[Product::COUNT][PREFILL_THREADS];
  Product gated(gate, expert, first_output, all_groups(gate), rows, input);
  UNROLL for (int i = 0; i < Product::COUNT; i++)
    gates[i][thread_index()] = to_half(gate_activation(gated[i], gelu, Sigmoid{}));
  Product raised(up, expert, first_output, all_groups(up), rows, input);
  UNROLL for (int i = 0; i < Product::COUNT; i++) {
    int row = Product::row(i), output = first_output + Product::output(i);
    if (row < rows && output < gate.outputs)
      target(row)[output] = to_half(gates[i][thread_index()] * raised[i]);
  }
}

// Adds one output of one row into every stream. All loads come before the first store, which might alias
// them.
INLINE void add_to_streams(const Residual& r, int row, int output, float value) {
  float* target = r.values + (i64)row * r.streams * r.width + output;
  float before[MAX_STREAMS], weights[MAX_STREAMS];
  UNROLL for (int s = 0; s < MAX_STREAMS; s++) {
    before[s] = target[min(s, r.streams - 1) * r.width];
    weights[s] = r.inject ? r.inject[row * r.streams + min(s, r.streams - 1)] : r.gain;
  }
  UNROLL for (int s = 0; s < MAX_STREAMS; s++) {
    if (s < r.streams) target[s * r.width] = fma(weights[s], value, r.replaces ? 0 : before[s]);
  }
}
