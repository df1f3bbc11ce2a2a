// Matrix products for many rows. A block owns PREFILL_OUTPUTS outputs of BLOCK_ROWS rows, and each wave a
// share of the outputs. The block stages the inputs in shared memory, and fetches one stage while it
// multiplies the last. A row takes its groups in order, so its bits do not depend on the build or on the
// other rows.
#pragma once

#include "widening.h"

// A tall block widens each weight for more rows, but there must be enough of them to fill the GPU.
#ifdef TALL
constexpr int BLOCK_ROWS = TALL_ROWS;
#else
constexpr int BLOCK_ROWS = PREFILL_ROWS;
#endif

#define PREFILL_KERNEL(threads) LEAN_KERNEL(threads, BLOCK_ROWS > PREFILL_ROWS ? 2 : 3)

constexpr int WAVE_OUTPUTS = PREFILL_OUTPUTS / (PREFILL_THREADS / WAVE);

// The neighbouring outputs of one row that a lane holds.
template <class T = float>
using Outputs = Vector<T, LANE_OUTPUTS>;

// Rows of an array, by their offsets in bytes. With those in 32 bits, an address takes no vector arithmetic.
template <class T, class Offset>
struct Rows {
  T* start;
  Offset offset;

  INLINE T* at(u32 byte) const { return (T*)((const u8*)start + byte); }
  INLINE T* operator()(int row, u32 column) const { return at(offset(row) + column * (u32)sizeof(T)); }
};

template <class T, class Offset>
INLINE Rows<T, Offset> rows_at(T* start, Offset offset) {
  return {start, offset};
}

// Those of a [rows, stride] array from `first` on.
template <class T>
INLINE auto rows_from(T* array, int stride, int first) {
  return rows_at(array + (i64)first * stride,
                 [=](int row) LAMBDA { return multiply_small(row, stride * sizeof(T)); });
}

struct PrefillProduct {
  static constexpr int ROWS = BLOCK_ROWS, TILES = WAVE_OUTPUTS / TILE, STEPS = ROWS / TILE;
  // Wide fragments or unquantised weights leave registers for only one group ahead.
  static constexpr int MOST_GROUPS = LANE_PIECES < 4 ? 2 : 1;
  template <int GROUPS>
  static constexpr int STRIDE = GROUPS * GROUP + (GROUPS > 1 ? ROW_PADDING : ROW_PADDING % GROUP);

  float8 sums[TILES][STEPS] = {};
  int rows, wave_output;

  static INLINE half* stage(int parity) {
    static SHARED half stages[2][ROWS * STRIDE<MOST_GROUPS>];
    return stages[parity];
  }

  // Every thread of the block must take part.
  template <class Offset>
  INLINE PrefillProduct(const Matrix& w, int expert, int first_output, Groups groups, int rows,
                        Rows<const half, Offset> input)
      : rows(rows), wave_output(first_output + uniform(wave_index()) * WAVE_OUTPUTS) {
    const u8* tiles[TILES];
    UNROLL for (int t = 0; t < TILES; t++)
      tiles[t] = tile_start(w, expert, min(wave_output + t * TILE, w.outputs - 1));
    with_format(w.format, [&]<class Format>(Format) LAMBDA { run<Format>(tiles, input, groups); });
    sync_shared();
  }

  // The first of the lane's Outputs in one of its tiles. It may be past the matrix.
  INLINE int output(int tile) const { return wave_output + tile * TILE + lane_output(lane_for_format()); }

  // Calls visit(row, step, index) for the lane's rows. `of` then gives a row's sums.
  template <class Visit>
  INLINE void each_row(Visit visit) const {
    int first = from_here(sum_row(0));
    UNROLL for (int step = 0; step < STEPS; step++) {
      if (step * TILE >= rows) continue;
      UNROLL for (int index = 0; index < OUTPUT_SUMS; index++) {
        int row = first + step * TILE + sum_row_offset(sum_of(0, index));
        if (row < rows) visit(row, step, index);
      }
    }
  }

  INLINE Outputs<> of(int tile, int step, int index) const {
    Outputs<> values;
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++)
      values[o] = sums[tile][step][sum_of(o, index)];
    return values;
  }

  // *place(row, tile) = combine(*place(row, tile), sums). A step's loads all come before its first store,
  // which might alias them.
  template <class Place, class Combine>
  INLINE void update(Place place, Combine combine) const {
    int first = from_here(sum_row(0));
    UNROLL for (int step = 0; step < STEPS; step++) {
      if (step * TILE >= rows) continue;
      auto row = [&](int i) LAMBDA { return first + step * TILE + sum_row_offset(sum_of(0, i / TILES)); };
      __remove_reference_t(decltype(*place(0, 0))) before[OUTPUT_SUMS * TILES];
      UNROLL for (int i = 0; i < OUTPUT_SUMS * TILES; i++)
        before[i] = *place(min(row(i), rows - 1), i % TILES);
      UNROLL for (int i = 0; i < OUTPUT_SUMS * TILES; i++) {
        auto after = combine(before[i], of(i % TILES, step, i / TILES));
        if (row(i) < rows) *place(min(row(i), rows - 1), i % TILES) = after;
      }
      issue_loads();
    }
  }

  template <class Format>
  INLINE void run(const u8* const (&tiles)[TILES], auto input, Groups groups) {
    constexpr int STAGE_GROUPS = Format::QUANTIZED ? MOST_GROUPS : 1,
                  STRIDE = PrefillProduct::STRIDE<STAGE_GROUPS>;
    constexpr int ROW_PIECES = STAGE_GROUPS * GROUP_PIECES, ROW_STEP = PREFILL_THREADS / ROW_PIECES;
    constexpr int THREAD_PIECES = ROWS / ROW_STEP;
    groups = groups.in_whole(BUNDLE<Format>);
    if (groups.begin >= groups.end) return;
    // Group `g` of a stage, or one inside the range if it is past the end.
    auto within = [&](int stage, int g) LAMBDA {
      if (BUNDLE<Format> > 1) return (min(stage, groups.end - 1) & -STAGE_GROUPS) + g;
      return min(stage + g, groups.end - 1);
    };
    int lane = lane_for_format();
    u32 thread = from_here(thread_index()), my_row = thread / ROW_PIECES,
        my_column = thread % ROW_PIECES * PIECE;
    // A bundle's steps are loaded together. Others go one by one, since the last may be past the end.
    constexpr int TOGETHER = BUNDLE<Format> > 1 ? STAGE_GROUPS : 1;
    PackedWeights<Format, TOGETHER, false> packed[STAGE_GROUPS / TOGETHER][TILES];
    half8 fetched[THREAD_PIECES];
    u32 starts[THREAD_PIECES];
    UNROLL for (int i = 0; i < THREAD_PIECES; i++)
      starts[i] = input.offset(min<int>(my_row + i * ROW_STEP, rows - 1));
    auto fetch = [&](int group) LAMBDA {
      u32 column = column_of<Format>(within(group, my_column / GROUP), my_column % GROUP / PIECE);
      UNROLL for (int i = 0; i < THREAD_PIECES; i++)
        fetched[i] = eight_halves(input.at(starts[i] + column * (u32)sizeof(half)));
      UNROLL for (int g = 0; g < STAGE_GROUPS; g += TOGETHER) {
        UNROLL for (int t = 0; t < TILES; t++)
          packed[g][t].load(tiles[t], within(group, g), lane);
      }
    };
    fetch(groups.begin);
    _Pragma("nounroll") for (int group = groups.begin, parity = 0; group < groups.end;
                             group += STAGE_GROUPS, parity ^= 1) {
      UNROLL for (int i = 0; i < THREAD_PIECES; i++)
        *(half8*)(stage(parity) + (my_row + i * ROW_STEP) * STRIDE + my_column) = fetched[i];
      WeightFragment w[STAGE_GROUPS][TILES];
      UNROLL for (int i = 0; i < STAGE_GROUPS * TILES; i++) {
        int g = i / TILES, step = g % TOGETHER;
        w[g][i % TILES] = packed[g - step][i % TILES].widened(within(group, g - step), step, lane);
      }
      fetch(group + STAGE_GROUPS);
      sync_shared();
      UNROLL for (int g = 0; g < STAGE_GROUPS; g++) {
        if (g < TOGETHER || group + g < groups.end) multiply<STRIDE>(w[g], stage(parity) + g * GROUP);
      }
    }
  }

  // Steps go in pairs where registers allow, so that their loads from shared memory can run ahead.
  template <int STRIDE>
  INLINE void multiply(const WeightFragment (&w)[TILES], const half* staged) {
    constexpr int TOGETHER = LANE_PIECES < 4 ? 2 : 1;
    UNROLL for (int first = 0; first < STEPS; first += TOGETHER) {
      if (first && first * TILE >= rows) continue;
      UNROLL for (int step = first; step < first + TOGETHER; step++) {
        auto x = load_inputs<TILE>(step * TILE, 0, [&](int row, int column) LAMBDA {
          return eight_halves(staged + row * STRIDE + column);
        });
        UNROLL for (int t = 0; t < TILES; t++)
          matrix_step(sums[t][step], w[t], x);
      }
    }
  }
};

// One block's share of weights * input over `groups`, for matrices whose outputs lie side by side.
struct Projection {
  Segment<PREFILL_OUTPUTS> segment;
  Matrix w;
  bool aligned;  // a lane's Outputs can be stored at once
  PrefillProduct product;

  template <class Input>
  INLINE Projection(const Segments& weights, int block, Groups groups, int rows, Input input)
      : segment(weights, block),
        w(weights.part[segment.index]),
        aligned(!((w.outputs | segment.column | weights.outputs) % LANE_OUTPUTS)),
        product(w, 0, segment.first_output, groups, rows, input) {}

  // Writes the sums times `scale` at target(row, column), as floats or halves.
  template <class Target>
  INLINE void store(Target target, float scale = 1) const {
    int first = product.output(0);
    product.each_row([&](int row, int step, int index) LAMBDA {
      auto* at = target(row, segment.column + first);
      using Value = __remove_reference_t(decltype(*at));
      UNROLL for (int t = 0; t < product.TILES; t++) {
        Outputs<Value> values;
        if constexpr (__is_same(Value, half)) {
          values = to_halves(product.of(t, step, index) * scale);
        } else {
          values = product.of(t, step, index) * scale;
        }
        if (aligned) {
          if (first + t * TILE < w.outputs) *(Outputs<Value>*)(at + t * TILE) = values;
          continue;
        }
        UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
          if (first + t * TILE + o < w.outputs) at[t * TILE + o] = values[o];
        }
      }
    });
  }
};

// target(row, output) = silu(gate x) * (up x) / GATED_HEADROOM for one block's outputs, and zeros up to a
// whole group. Between the two products, each thread keeps its gates in the target.
template <class Weights, class Input, class Target>
INLINE void swiglu_block(Weights gate_or_up, bool gelu, int expert, int first_output, int rows, Input input,
                         Target target) {
  static_assert(WAVE_OUTPUTS == GROUP);
  _Pragma("nounroll") for (int up = 0; up < 2; up++) {
    Matrix w = gate_or_up(up);
    PrefillProduct product(w, expert, first_output, all_groups(w), rows, input);
    if (product.wave_output >= w.outputs) continue;
    int first = product.output(0);
    auto gates = [&](int row, int tile) LAMBDA { return (Outputs<half>*)(target(row, first) + tile * TILE); };
    if (up) {
      product.update(gates, [](Outputs<half> gate, Outputs<> sums) LAMBDA {
        return to_halves(__builtin_convertvector(gate, Outputs<>) * sums);
      });
      continue;
    }
    product.each_row([&](int row, int step, int index) LAMBDA {
      UNROLL for (int t = 0; t < product.TILES; t++) {
        Outputs<> values = product.of(t, step, index);
        UNROLL for (int o = 0; o < LANE_OUTPUTS; o++)
          values[o] = first + t * TILE + o < w.outputs ? gate_activation(values[o], gelu, Sigmoid{}) : 0;
        *gates(row, t) = to_halves(values * (1.0f / GATED_HEADROOM));
      }
    });
  }
}
