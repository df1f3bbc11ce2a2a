// Weights times activations, for every format and op.
//
// On upload a matrix is cut into tiles of TILE rows, and the rows' blocks are interleaved cell by cell, with
// their edges after them. A wave then reads one contiguous run per step. It widens the weights to half
// precision in registers and hands them to the matrix instruction, which treats each input row alike: a row's
// sums are the same bits whatever rows lie beside it.
#pragma once

#include "../formats/formats.h"
#include "math.h"

constexpr int CELL_BYTES = 8;

// The block that holds input `column` of row `output` of a tile.
template <class Format>
struct TiledBlock {
  const u8* start;
  int output;

  INLINE TiledBlock(const u8* tile, int output, u32 column)
      : start((const u8*)__builtin_assume_aligned(tile + column / Format::WEIGHTS * (TILE * Format::BYTES),
                                                  32)),
        output(output) {}

  INLINE const u8* cell(u32 byte) const { return start + byte * TILE + output * CELL_BYTES; }
  INLINE const u8* edge_start() const {
    return start + TILE * BODY_BYTES<Format> + output * Format::EDGE_BYTES;
  }

  template <int WORDS>
  INLINE Words<WORDS> body(u32 byte) const {
    Words<WORDS> words;
    UNROLL for (int i = 0; i < WORDS; i += 2) {
      Words<2> pair = ((const Words<2>*)cell(byte))[i / 2 * TILE];
      words[i] = pair.x;
      words[i + 1] = pair.y;
    }
    return words;
  }

  template <class T>
  INLINE T edge(int byte) const {
    return *(const T*)(edge_start() + byte);
  }
};

INLINE const u8* tile_start(const Matrix& w, int expert, int output) {
  return w.data + expert * w.expert_bytes + (i64)(output / TILE * TILE) * w.row_bytes;
}

template <class Format>
INLINE half8 widen(TiledBlock<Format> block, int first) {
  if constexpr (Format::QUANTIZED) {
    // A byte placed under the exponent of 1024 reads as the half 1024 + byte.
    constexpr u32 EXPONENTS = 0x64646464, SIGNS = Format::SIGNED ? 0x80808080 : 0;
    constexpr half BIAS = 1024 + Format::ZERO + (Format::SIGNED ? 128 : 0);
    Words<2> codes = Format::template codes<2>(block, first) ^ SIGNS;
    Words<4> biased = {pick_bytes<0x4140>(codes.x, EXPONENTS), pick_bytes<0x4342>(codes.x, EXPONENTS),
                       pick_bytes<0x4140>(codes.y, EXPONENTS), pick_bytes<0x4342>(codes.y, EXPONENTS)};
    return (bits<half8>(biased) - BIAS) * Format::scale(block, first);
  } else {
    return __builtin_convertvector(Format::values(block, first), half8);
  }
}

// `input(row, column)` gives eight halves.
template <int ROWS, class Input>
INLINE InputFragment<ROWS> load_inputs(int first_row, int column, Input input) {
  InputFragment<ROWS> x;
  UNROLL for (int r = 0; r < LANE_ROWS<ROWS>; r++) {
    UNROLL for (int p = 0; p < LANE_PIECES; p++) {
      x.at[r][p] = input(first_row + lane_row(r) % ROWS, column + lane_piece(p) * PIECE);
    }
  }
  return x;
}

INLINE half8 eight_halves(const half* at) { return *(const half8*)at; }

// Rows of a [rows, stride] array from `first` on. Rows past the end repeat the last.
INLINE auto rows_of(const half* x, int stride, int first, int rows) {
  return [=](int row, int column)
             LAMBDA { return eight_halves(x + (i64)min(first + row, rows - 1) * stride + column); };
}

struct Groups {
  int begin, end;

  // Part `slice` of `slices` near-equal parts.
  INLINE Groups part(int slice, int slices) const {
    int step = divide_up(end - begin, slices);
    return {begin + slice * step, min(begin + (slice + 1) * step, end)};
  }
};

INLINE Groups all_groups(const Matrix& w) { return {0, w.inputs / GROUP}; }

// One wave's sums over TILES tiles and ROWS rows, taken in group order. AHEAD groups are loaded at a time.
template <int TILES, int ROWS, int AHEAD>
struct Product {
  static constexpr int STEP_ROWS = ROWS < TILE ? ROWS : TILE, STEPS = ROWS / STEP_ROWS;
  static constexpr int STEP_SUMS = STEP_ROWS / 2, COUNT = TILES * STEPS * STEP_SUMS;

  float8 sums[TILES][STEPS] = {};

  // This lane's sum `i`, and where in the wave's rectangle it lies.
  INLINE float operator[](int i) const {
    return sums[i / STEP_SUMS / STEPS][i / STEP_SUMS % STEPS][i % STEP_SUMS];
  }
  static INLINE int row(int i) { return i / STEP_SUMS % STEPS * STEP_ROWS + sum_row(i % STEP_SUMS); }
  static INLINE int output(int i) { return i / STEP_SUMS / STEPS * TILE + sum_output(i % STEP_SUMS); }

  template <class Input>
  INLINE Product(const Matrix& w, int expert, int first_output, Groups groups, Input input) {
    const u8* tiles[TILES];
    UNROLL for (int t = 0; t < TILES; t++)
      tiles[t] = tile_start(w, expert, min(first_output + t * TILE, w.outputs - 1));
    with_format(w.format, [&]<class Format>(Format) LAMBDA {
      // Wide fragments leave registers for fewer groups in flight.
      constexpr int LONG_RUN = Format::QUANTIZED && LANE_PIECES < 4 ? AHEAD : 2;
      int group = groups.begin;
      if constexpr (AHEAD > 2 && LONG_RUN > 2) run<Format, LONG_RUN>(tiles, group, groups.end, input);
      if constexpr (AHEAD > 1) run<Format, 2>(tiles, group, groups.end, input);
      run<Format, 1>(tiles, group, groups.end, input);
    });
  }

  template <class Format, int COUNT, class Input>
  INLINE void run(const u8* const (&tiles)[TILES], int& group, int end, Input input) {
    _Pragma("nounroll") for (; group + COUNT <= end; group += COUNT) {
      __builtin_assume(group >= 0 && group < 1 << 20);
      WeightFragment w[COUNT][TILES];
      UNROLL for (int g = 0; g < COUNT; g++) {
        UNROLL for (int t = 0; t < TILES; t++)
          w[g][t] = load_weights<Format>(tiles[t], (group + g) * GROUP);
      }
      UNROLL for (int g = 0; g < COUNT; g++) {
        UNROLL for (int step = 0; step < STEPS; step++) {
          auto x = load_inputs<STEP_ROWS>(step * STEP_ROWS, (group + g) * GROUP, input);
          UNROLL for (int t = 0; t < TILES; t++)
            matrix_step(sums[t][step], w[g][t], x);
        }
      }
    }
  }

  template <class Format>
  static INLINE WeightFragment load_weights(const u8* tile, u32 column) {
    WeightFragment w;
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
      TiledBlock<Format> block(tile, lane_output(o), column);
      UNROLL for (int p = 0; p < LANE_PIECES; p++) {
        w.at[o][p] = widen(block, column % Format::WEIGHTS + lane_piece(p) * PIECE);
      }
    }
    return w;
  }
};

// Decode: a block owns one tile, its waves split the inputs, and their sums meet here in wave order.
using DecodeProduct = Product<1, DECODE_ROWS, 5>;
constexpr int DECODE_SUMS = DECODE_ROWS * TILE;
constexpr int DECODE_THREADS = MAX_SLICES * WAVE;

struct SliceSums {
  float at[MAX_SLICES][DECODE_SUMS];

  INLINE void put(int slice, const DecodeProduct& product) {
    UNROLL for (int i = 0; i < product.COUNT; i++)
      at[slice][product.row(i) * TILE + product.output(i)] = product[i];
  }

  // Thread t gets row t / TILE, output t % TILE.
  INLINE float total(int first, int count) const {
    float sum = 0;
    _Pragma("unroll 4") for (int slice = first; slice < first + count; slice++) sum +=
        at[slice][thread_index()];
    return sum;
  }
};

// Prefill: a block owns PREFILL_OUTPUTS outputs of some rows, and each wave a share of the outputs.
constexpr int WAVE_OUTPUTS = PREFILL_OUTPUTS / (PREFILL_THREADS / WAVE);
template <int ROWS>
using PrefillProduct = Product<WAVE_OUTPUTS / TILE, ROWS,
                               ROWS <= 16        ? 4
                               : LANE_PIECES < 4 ? 2
                                                 : 1>;

// One block's share of weights * input over `groups`, by either shape. `emit(row, column, value)` gets rows
// counted from the block's first, and columns across all segments.
template <class Input, class Emit>
INLINE void project_decode(const Segments& weights, int block, Groups groups, int slices, int rows,
                           Input input, Emit emit) {
  static SHARED SliceSums sums;
  Segment<TILE> segment(weights, block);
  Matrix w = weights.part[segment.index];
  sums.put(wave_index(), DecodeProduct(w, 0, segment.first_output, groups.part(wave_index(), slices), input));
  sync_block();
  int row = thread_index() / TILE, output = segment.first_output + thread_index() % TILE;
  if (row < min(rows, DECODE_ROWS) && output < w.outputs)
    emit(row, segment.column + output, sums.total(0, slices));
}

template <int ROWS, class Input, class Emit>
INLINE void project_prefill(const Segments& weights, int block, Groups groups, int rows, Input input,
                            Emit emit) {
  Segment<PREFILL_OUTPUTS> segment(weights, block);
  Matrix w = weights.part[segment.index];
  int first_output = segment.first_output + wave_index() * WAVE_OUTPUTS;
  if (first_output >= w.outputs) return;
  PrefillProduct<ROWS> product(w, 0, first_output, groups, input);
  UNROLL for (int i = 0; i < product.COUNT; i++) {
    int row = product.row(i), output = first_output + product.output(i);
    if (row < rows && output < w.outputs) emit(row, segment.column + output, product[i]);
  }
}
