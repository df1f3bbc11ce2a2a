// Matrix products for up to BUILT_ROWS rows. A block owns a tile or two, its waves split the inputs, each
// takes its groups in order, and their sums are added in wave order. Nothing here depends on the row count.
#pragma once

#include "widening.h"

#ifdef WIDE
constexpr int BUILT_ROWS = DECODE_ROWS;
#else
constexpr int BUILT_ROWS = NARROW_ROWS;
#endif

// A wide build has twice the inputs in registers, so half as many of its blocks fit a processor.
#define DECODE_KERNEL(threads, blocks) \
  LEAN_KERNEL(threads, (blocks * NARROW_ROWS + BUILT_ROWS - 1) / BUILT_ROWS)

constexpr int DECODE_SUMS = BUILT_ROWS * TILE;
constexpr int DECODE_THREADS = MAX_SLICES * WAVE;

struct Nothing {
  INLINE void operator()() const {}
};

// A tile has as many 16-byte cells as a row has bytes.
INLINE void prefetch_tile(const Matrix& w, int first_output) {
  if (lane_index() == 0) prefetch_cells(tile_start(w, 0, first_output), w.row_bytes);
}

// The first of one wave's weights. More would hold up the kernel that is still running.
INLINE void prefetch(const Matrix& w, int expert, int first_output, Groups groups) {
  constexpr int CELLS = 80;
  int begin = groups.begin * (w.row_bytes * reciprocal(w.inputs / GROUP));
  if (lane_index() == 0 && begin < w.row_bytes)
    prefetch_cells(tile_start(w, expert, first_output) + begin * TILE, min(w.row_bytes - begin, CELLS));
}

// Of a block's tiles. One past the matrix's end repeats the first.
INLINE int first_of_tile(const Matrix& w, int first_output, int tile) {
  return tile && first_output + tile * TILE < w.outputs ? first_output + tile * TILE : first_output;
}

template <int TILES>
INLINE void prefetch_tiles(const Matrix& w, int expert, int first_output, Groups groups) {
  UNROLL for (int t = 0; t < TILES; t++)
    prefetch(w, expert, first_of_tile(w, first_output, t), groups);
}

// One wave's sums, for neighbouring tiles that share each load of the inputs. The speed of memory is reached
// by having several groups in flight at a time.
template <int TILES = 1>
struct DecodeProduct {
  static constexpr int COUNT = DECODE_SUMS / WAVE, LONG_RUN = 5;
  float8 sums[TILES] = {};

  // `ready` is called between asking for each run's weights and for its inputs.
  template <class Input, class Ready = Nothing>
  INLINE DecodeProduct(const Matrix& w, int expert, int first_output, Groups groups, Input input,
                       Ready ready = {}) {
    // With the first one in the loop too, RDNA3's experts would take 40 more registers.
    const u8* tiles[TILES] = {tile_start(w, expert, first_output)};
    UNROLL for (int t = 1; t < TILES; t++)
      tiles[t] = tile_start(w, expert, first_of_tile(w, first_output, t));
    with_format(w.format, [&]<class Format>(Format) LAMBDA {
      if constexpr (BUNDLE<Format> > 1) {
        Groups bundles = groups.in_whole(BUNDLE<Format>);
        run<Format, BUNDLE<Format>>(tiles, bundles, input, ready);
      } else {
        if constexpr (Format::TUNED) {
          if constexpr (Format::QUANTIZED) run<Format, LONG_RUN>(tiles, groups, input, ready);
          run<Format, 2>(tiles, groups, input, ready);
        }
        run<Format, 1>(tiles, groups, input, ready);
      }
    });
  }

  template <class Format, int RUN, class Input, class Ready>
  INLINE void run(const u8* (&tiles)[TILES], Groups& groups, Input input, Ready ready) {
    int lane = lane_for_format();
    _Pragma("nounroll") for (; groups.begin + RUN <= groups.end; groups.begin += RUN) {
      PackedWeights<Format, RUN, Format::TUNED> w[TILES];
      int first = w[0].known(groups.begin);
      UNROLL for (int t = 0; t < TILES; t++)
        w[t].load(tiles[t], first, lane);
      ready();
      // RDNA3's inputs take four times the registers, so there fewer are asked for ahead.
      constexpr int AHEAD = LANE_PIECES < 4 || RUN < 2 ? RUN : 2;
      InputFragment<BUILT_ROWS> x[RUN];
      auto fetch = [&](int step) LAMBDA {
        x[step] =
            load_inputs<BUILT_ROWS, BUNDLE<Format> * PIECE>(0, column_of<Format>(first + step, 0), input);
      };
      UNROLL for (int step = 0; step < AHEAD; step++)
        fetch(step);
      issue_loads();
      UNROLL for (int step = 0; step < RUN; step++) {
        UNROLL for (int t = 0; t < TILES; t++)
          matrix_step(sums[t], w[t].widened(first, step, lane), x[step]);
        if (step + AHEAD >= RUN) continue;
        fetch(step + AHEAD);
        issue_loads();
      }
    }
  }
};

template <int TILES = 1, int SLICES = MAX_SLICES>
struct SliceSums {
  float at[TILES * SLICES][DECODE_SUMS];

  INLINE void put(int slice, const DecodeProduct<TILES>& product) {
    UNROLL for (int t = 0; t < TILES; t++) {
      UNROLL for (int i = 0; i < product.COUNT; i++)
        at[t * SLICES + slice][sum_row(i) * TILE + sum_output(i)] = product.sums[t][i];
    }
  }

  // Thread t gets row t % DECODE_SUMS / TILE, output t % TILE.
  INLINE float total(int first, int count, int tile = 0) const {
    float sum = 0;
    _Pragma("unroll 4") for (int slice = first; slice < first + count; slice++) sum +=
        at[tile * SLICES + slice][thread_index() % DECODE_SUMS];
    return sum;
  }
};

// What a folded norm multiplies this thread's row by. The TILE threads of a row add up its squares between
// them.
INLINE float norm_scale(const FoldedNorm& norm, int rows) {
  if (!norm.weighted) return 1;
  int pairs = norm.width / GROUP, row = min(thread_index() / TILE, rows - 1);
  auto* squares = (const Vector<float, 2>*)norm.squares + row * pairs;
  constexpr int IN_FLIGHT = 10;
  float total = 0;
  _Pragma("nounroll") for (int first = 0; first < pairs; first += IN_FLIGHT * TILE) {
    Vector<float, 2> two[IN_FLIGHT];
    int mine = first + thread_index() % TILE;
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      two[i] = squares[min(mine + i * TILE, pairs - 1)];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      total += mine + i * TILE < pairs ? two[i].x + two[i].y : 0;
  }
  return HEADROOM * inverse_rms(lanes_sum<TILE>(total), norm.width, norm.eps);
}

// Whether this wave has threads for any of the rows.
INLINE bool has_rows(int rows) { return uniform(wave_index()) * (WAVE / TILE) < rows; }

// One block's share of weights * input over `groups`. `emit(row, column, value)` counts columns across all
// segments.
template <int SLICES, int TILES = 1, class Input, class Emit>
INLINE void project_decode(const Segments& weights, int block, Groups groups, int rows, Input input,
                           Emit emit, const FoldedNorm& norm = {}) {
  static SHARED SliceSums<TILES, SLICES> sums;
  Segment<TILES * TILE> segment(weights, block);
  Matrix w = weights.part[segment.index];
  Groups mine = groups.part(uniform(wave_index()), SLICES);
  prefetch_tiles<TILES>(w, 0, segment.first_output, mine);
  await_earlier_kernels();
  sums.put(wave_index(), DecodeProduct<TILES>(w, 0, segment.first_output, mine, input));
  float scale = has_rows(rows) ? norm_scale(norm, rows) : 0;
  sync_shared();
  UNROLL for (int t = 0; t < TILES; t++) {
    int row = thread_index() / TILE, output = segment.first_output + t * TILE + thread_index() % TILE;
    if (row < min(rows, BUILT_ROWS) && output < w.outputs)
      emit(row, segment.column + output, sums.total(0, SLICES, t) * scale);
  }
}

// emit(row, output, silu(gate x) * (up x) / GATED_HEADROOM) for a block's tiles. Half of its waves take each
// matrix.
constexpr int SWIGLU_THREADS = EXPERT_SLICES * WAVE;

template <int TILES = 1, class Input, class Emit>
INLINE void swiglu_tiles(const Matrix& gate, const Matrix& up, bool gelu, int expert, int first_output,
                         int rows, Input input, Emit emit, const FoldedNorm& norm = {}) {
  constexpr int SLICES = EXPERT_SLICES / 2;
  static SHARED SliceSums<TILES, EXPERT_SLICES> sums;
  int wave = uniform(wave_index());
  Matrix w = gate;
  if (wave >= SLICES) w = up;
  Groups mine = all_groups(w).part(wave % SLICES, SLICES);
  prefetch_tiles<TILES>(w, expert, first_output, mine);
  await_earlier_kernels();
  sums.put(wave, DecodeProduct<TILES>(w, expert, first_output, mine, input));
  float scale = has_rows(rows) ? norm_scale(norm, rows) : 0;
  sync_shared();
  UNROLL for (int t = 0; t < TILES; t++) {
    int row = thread_index() / TILE, output = first_output + t * TILE + thread_index() % TILE;
    if (row >= rows || output >= w.outputs) return;
    float gated =
        gate_activation(sums.total(0, SLICES, t) * scale, gelu, Sigmoid{}) * (1.0f / GATED_HEADROOM);
    emit(row, output, to_half(gated * (sums.total(SLICES, SLICES, t) * scale)));
  }
}

// Adds into one tile of the residual, by a block of DECODE_THREADS. A thread takes one row and output
// of a stream or two. It fetches the first when it is made, so that the product hides the wait.
struct StreamUpdate {
  int tile, row = thread_index() % DECODE_SUMS / TILE, stream = thread_index() / DECODE_SUMS;
  float before = 0, weight, norm = 0;

  INLINE StreamUpdate(const Residual& r, int tile = block_x()) : tile(tile), weight(r.gain) { fetch(r); }

  INLINE int output() const { return tile * TILE + thread_index() % TILE; }

  INLINE void fetch(const Residual& r) {
    if (row >= r.rows.fixed || stream >= r.streams) return;
    if (!r.replaces) before = r.values[(row * r.streams + stream) * r.width + output()];
    if (r.inject) weight = r.inject[row * r.streams + stream];
    if (r.next_norm) norm = r.next_norm[stream * r.width + output()];
  }

  // Whole waves must call it.
  INLINE void add(const Residual& r, float value) {
    for (; stream < r.streams; stream += DECODE_THREADS / DECODE_SUMS, fetch(r)) {
      float after = fma(weight, value, before), squares = lanes_sum<TILE>(after * after);
      int at = row * r.streams + stream;
      if (row >= r.rows.fixed) continue;
      r.values[at * r.width + output()] = after;
      if (!r.next_norm) continue;
      r.weighted[at * r.width + output()] = to_half(after * norm * (1.0f / HEADROOM));
      if (thread_index() % TILE == 0) r.squares[at * (r.width / TILE) + tile] = squares;
    }
  }

  // Whether this wave has any row to update.
  INLINE bool needed(const Residual& r) const {
    return row - row % (WAVE / TILE) < r.rows.fixed && stream < r.streams;
  }
};
