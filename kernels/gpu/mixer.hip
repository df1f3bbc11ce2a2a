// The hyper-connection mixer, for decode:
//   n = rms(each stream) * norm;  x = mean over streams of sigmoid(up silu(down n / S)) * n;
//   inject = 2 sigmoid(inject rows of down n / S).
// `down` multiplies each stream apart and scales by its rms afterwards, so that nothing waits on a reduction.
// `up` adds those partial sums.
//
// Both are one launch. The blocks of `up` fetch their weights, and then wait for the partial sums.
// The last to have read them clears them. A block's job goes by the order in which
// it started, so none waits for one that has yet to start.
#include "decode.h"
#include "handover.h"

// Of blocks. The last to raise a count clears it.
enum Count { STARTED = 0, ACTIVATED = COUNT_SPACING };

// A column's partial sums fill one cell of four, or two if there are more than four streams.
INLINE int column_cells(const Mixer& a) { return a.residual.streams > 4 ? 2 : 1; }
INLINE Words<4>* partials_of(const Mixer& a, int row, int column) {
  return (Words<4>*)a.partials + (row * a.down.outputs + column) * column_cells(a);
}

// The sum of one stream's squares, which the TILE threads of a row add up between them.
struct Squares {
  static constexpr int IN_FLIGHT = 10;
  float loaded[IN_FLIGHT];
  const float* own;
  int tiles;

  INLINE Squares(const Residual& r, int row, int stream) : tiles(r.width / TILE) {
    own = r.squares + (min(row, r.rows.fixed - 1) * r.streams + stream) * tiles;
  }

  INLINE void fetch(int first = thread_index() % TILE) {
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      loaded[i] = own[min(first + i * TILE, tiles - 1)];
  }

  // After the first `fetch`. Whole waves must call it.
  INLINE float inverse_rms(float eps) {
    float total = 0;
    for (int first = thread_index() % TILE; first < tiles; first += IN_FLIGHT * TILE) {
      if (first >= TILE) fetch(first);
      UNROLL for (int i = 0; i < IN_FLIGHT; i++)
        total += first + i * TILE < tiles ? loaded[i] : 0;
    }
    return ::inverse_rms(lanes_sum<TILE>(total), tiles * TILE, eps);
  }
};

// Prepares the next mixer or norm, for a residual that no op has just added to. A block per tile.
KERNEL(DECODE_THREADS) weigh(Residual r) {
  await_earlier_kernels();
  StreamUpdate(r).add(r, 0);
}

// A block for each tile of each stream.
INLINE void mix_down(const Mixer& a, SliceSums<>& sums, int tile, int stream) {
  const Residual& r = a.residual;
  int groups = r.width / GROUP, slice = uniform(wave_index()), row = thread_index() / TILE;
  Squares squares(r, row, stream);
  Segment<TILE> segment(a.down, tile);
  Matrix w = a.down.part[segment.index];
  Groups mine = Groups{stream * groups, (stream + 1) * groups}.part(slice, MAX_SLICES);
  await_earlier_kernels();
  if (has_rows(r.rows.fixed)) squares.fetch();
  sums.put(slice, DecodeProduct(w, 0, segment.first_output, mine,
                                rows_of(r.weighted, r.streams * r.width, 0, r.rows.fixed)));
  sync_shared();

  if (!has_rows(r.rows.fixed)) return;
  float scale = squares.inverse_rms(a.eps);
  int output = segment.first_output + thread_index() % TILE;
  if (row >= r.rows.fixed || output >= w.outputs) return;
  u32* partials = (u32*)partials_of(a, row, segment.column + output);
  float sum = sums.total(0, MAX_SLICES) * scale * (HEADROOM * reciprocal(r.streams));
  post_sum(partials + stream, sum);
  for (int missing = r.streams; !stream && missing < 4 * column_cells(a); missing++)
    post_sum(partials + missing, 0);
}

// Half of the block multiplies, and the other half makes its input while the weights are on their way.
constexpr int PRODUCT_WAVES = MAX_SLICES / 2, ACTIVATION_THREADS = DECODE_THREADS / 2;
static_assert(PRODUCT_WAVES == MAX_STREAMS);

// An odd number of groups puts neighbouring rows in different banks. At the largest rank there is no room for
// that: 16 rows then take exactly the 48 KiB that NVIDIA allows.
INLINE int low_rank_stride(const Mixer& a) { return min(a.up.inputs | GROUP, MAX_RANK); }

// Every block repeats the activation. The first also writes `inject`.
template <int IN_FLIGHT, bool MANY_STREAMS>
INLINE void activate(const Mixer& a, int tile, half* low_rank) {
  const Residual& r = a.residual;
  int columns = max(a.up.inputs, a.down.outputs), count = r.rows.fixed * columns;
  _Pragma("nounroll") for (int start = uniform(wave_index()) * WAVE - ACTIVATION_THREADS; start < count;
                           start += IN_FLIGHT * ACTIVATION_THREADS) {
    constexpr int CELLS = 1 + MANY_STREAMS;
    int rows[IN_FLIGHT], first = start + lane_index();
    float4 cells[IN_FLIGHT * CELLS];
    await_sums(cells, [&](int cell) LAMBDA {
      int i = cell / CELLS, item = min(first + i * ACTIVATION_THREADS, count - 1);
      rows[i] = (item + 0.5f) * reciprocal(columns);  // exact for so few items, and cheaper than dividing
      return partials_of(a, rows[i], min(item - rows[i] * columns, a.down.outputs - 1)) + cell % CELLS;
    });
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      int row = rows[i], column = first + i * ACTIVATION_THREADS - row * columns;
      float lowered = total_of(MANY_STREAMS ? cells[CELLS * i] + cells[CELLS * i + MANY_STREAMS] : cells[i]);
      float gate = sigmoid(lowered);
      if (column < a.up.inputs)
        low_rank[row * low_rank_stride(a) + column] = to_half(column < a.rank ? lowered * gate : 0);
      if (tile == 0 && column >= a.rank && column < a.down.outputs)
        a.inject[row * r.streams + column - a.rank] = 2 * gate;
    }
  }
}

// A block per tile of x. Each branch passes the first barrier exactly once.
INLINE void mix_up(const Mixer& a, SliceSums<>& sums, int tile) {
  const Residual& r = a.residual;
  static SHARED half low_rank[BUILT_ROWS * MAX_RANK];
  auto terms = sums.at + PRODUCT_WAVES;  // the slices that the product leaves free
  int first_output = tile * TILE, wave = uniform(wave_index());
  int slices = r.streams > PRODUCT_WAVES / 2 ? 1 : 2, at = thread_index() % DECODE_SUMS, row = at / TILE;
  if (wave < r.streams) prefetch_tile(a.up, wave * r.width + first_output);
  await_earlier_kernels();
  if (wave < r.streams * slices) {
    bool waiting = true;
    auto wait_for_activation = [&]() LAMBDA {
      if (waiting) sync_shared();
      waiting = false;
    };
    sums.put(wave,
             DecodeProduct(a.up, 0, (wave >> (slices - 1)) * r.width + first_output,
                           all_groups(a.up).part(wave & (slices - 1), slices),
                           rows_of(low_rank, low_rank_stride(a), 0, r.rows.fixed), wait_for_activation));
    wait_for_activation();
  } else if (wave < PRODUCT_WAVES) {
    sync_shared();
  } else {
    constexpr int STEP = ACTIVATION_THREADS / DECODE_SUMS;
    int first_stream = uniform(thread_index() % ACTIVATION_THREADS / DECODE_SUMS);
    _Pragma("nounroll") for (int s = first_stream; s < r.streams && uniform(row & -2) < r.rows.fixed;
                             s += STEP) {
      Squares squares(r, row, s);
      squares.fetch();
      int column = s * r.width + first_output + at % TILE;
      float value = r.values[min(row, r.rows.fixed - 1) * r.streams * r.width + column],
            norm = r.next_norm[column];
      terms[s][at] = value * squares.inverse_rms(a.eps) * norm;
    }
    if (r.streams > 4) {
      activate<2, true>(a, tile, low_rank);
    } else {
      r.rows.fixed == 1 ? activate<2, false>(a, tile, low_rank) : activate<6, false>(a, tile, low_rank);
    }
    sync_shared();
  }
  u32 activated = thread_index() == DECODE_THREADS - WAVE ? take_number(a.counts + ACTIVATED) + 1 : 0;
  sync_shared();
  if (wave == MAX_SLICES - 1 && ballot(activated == r.width / TILE)) {
    a.counts[ACTIVATED] = 0;
    _Pragma("nounroll") for (int i = lane_index(); i < r.rows.fixed * a.down.outputs * column_cells(a);
                             i += WAVE) partials_of(a, 0, 0)[i] = 0;
  }
  if (thread_index() >= r.rows.fixed * TILE) return;
  float x = 0;
  _Pragma("unroll 4") for (int s = 0; s < r.streams; s++) {
    float gate = sums.at[s * slices][at] + (slices > 1 ? sums.at[s * slices + 1][at] : 0);
    x = fma(sigmoid(gate), terms[s][at], x);
  }
  a.x[row * r.width + first_output + at % TILE] = to_half(x * reciprocal(r.streams));
}

DECODE_KERNEL(DECODE_THREADS, 2) mixer_decode(Mixer a) {
  static SHARED SliceSums sums;
  prefetch_arguments(a);
  int down_blocks = a.down_tiles * a.residual.streams;
  // The widest build has no other shared memory left.
  if (thread_index() == 0) sums.at[0][0] = take_number(a.counts + STARTED);
  sync_shared();
  int block = uniform(sums.at[0][0]);
  sync_shared();
  if (thread_index() == 0 && block + 1 == down_blocks + a.residual.width / TILE) a.counts[STARTED] = 0;
  if (block >= down_blocks) return mix_up(a, sums, block - down_blocks);
  int stream =
      uniform((block + 0.5f) * reciprocal(a.down_tiles));  // exact for so few, and cheaper than dividing
  mix_down(a, sums, block - stream * a.down_tiles, stream);
}
