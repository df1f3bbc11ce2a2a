// The hyper-connection mixer, for decode:
//   n = rms(each stream) * norm;  x = mean over streams of sigmoid(up silu(down n / S)) * n;
//   inject = 2 sigmoid(inject rows of down n / S).
// `down` multiplies each stream apart and scales by its rms afterwards, so that nothing waits on a reduction.
// `up` adds those partial sums. Both are one launch: the blocks of `up` fetch their weights, and wait until those
// of `down` have all counted themselves. A block's job goes by the order in which it started, so none waits
// for one that has yet to start.
#include "decode.h"

// A column's partial sums fill one float4, or two if there are more than four streams.
INLINE float* partials_of(const Mixer& a, int row, int column) {
  return a.partials + (row * a.down.outputs + column) * (a.residual.streams > 4 ? 8 : 4);
}

// Of blocks. The last to raise a count to its end clears it, or for DOWN_DONE, the last to have seen it.
enum Count { STARTED = 0, DOWN_DONE = COUNT_SPACING, UP_DONE = 2 * COUNT_SPACING };

// Prepares the next mixer or norm, for a residual that no op has just added to. A block per tile.
KERNEL(DECODE_THREADS) weigh(Residual r) {
  await_earlier_kernels();
  StreamUpdate(r).add(r, 0);
}

// A block for each tile of each stream.
INLINE void mix_down(const Mixer& a, SliceSums<>& sums, int tile, int stream) {
  const Residual& r = a.residual;
  constexpr int IN_FLIGHT = 10;
  int groups = r.width / GROUP, slice = uniform(wave_index()), tiles = r.width / TILE;
  int row = thread_index() / TILE, at = min(row, r.rows.fixed - 1) * r.streams + stream;
  // The TILE threads of a row add up its squares between them.
  float squares[IN_FLIGHT], total = 0;
  auto fetch_squares = [&](int first) LAMBDA {
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      squares[i] = r.squares[at * tiles + min(first + i * TILE, tiles - 1)];
  };
  Segment<TILE> segment(a.down, tile);
  Matrix w = a.down.part[segment.index];
  Groups mine = Groups{stream * groups, (stream + 1) * groups}.part(slice, MAX_SLICES);
  prefetch(w, 0, segment.first_output, mine);
  await_earlier_kernels();
  if (slice < DECODE_SUMS / WAVE) fetch_squares(thread_index() % TILE);
  sums.put(slice, DecodeProduct(w, 0, segment.first_output, mine,
                                rows_of(r.weighted, r.streams * r.width, 0, r.rows.fixed)));
  sync_shared();

  if (slice >= DECODE_SUMS / WAVE) return;
  for (int first = thread_index() % TILE; first < tiles; first += IN_FLIGHT * TILE) {
    if (first >= TILE) fetch_squares(first);
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      total += first + i * TILE < tiles ? squares[i] : 0;
  }
  float scale = inverse_rms(lanes_sum<TILE>(total), r.width, a.eps);
  int output = segment.first_output + thread_index() % TILE;
  if (row >= r.rows.fixed || output >= w.outputs) return;
  if (tile == 0 && output == 0) a.inverse_rms[at] = scale;
  partials_of(a, row, segment.column + output)[stream] =
      sums.total(0, MAX_SLICES) * scale * (HEADROOM * reciprocal(r.streams));
}

// Half of the block multiplies, and the other half makes its input while the weights are on their way.
constexpr int PRODUCT_WAVES = MAX_SLICES / 2, ACTIVATION_THREADS = DECODE_THREADS / 2;
static_assert(PRODUCT_WAVES == MAX_STREAMS);

// An odd number of groups puts neighbouring rows in different banks. At the largest rank there is no room for
// that: 16 rows then take exactly the 48 KiB that NVIDIA allows.
INLINE int low_rank_stride(const Mixer& a) { return min(a.up.inputs | GROUP, MAX_RANK); }

// Every block repeats the activation. The first also writes `inject`. Missing streams' partial sums are zero.
template <int IN_FLIGHT, bool MANY_STREAMS>
INLINE void activate(const Mixer& a, int tile, half* low_rank) {
  const Residual& r = a.residual;
  int columns = max(a.up.inputs, a.down.outputs), count = r.rows.fixed * columns;
  _Pragma("nounroll") for (int first = thread_index() % ACTIVATION_THREADS; first < count;
                           first += IN_FLIGHT * ACTIVATION_THREADS) {
    float lowered[IN_FLIGHT];
    int rows[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      int item = min(first + i * ACTIVATION_THREADS, count - 1);
      rows[i] = (item + 0.5f) * reciprocal(columns);  // exact for so few items, and cheaper than dividing
      auto* partials =
          (const float4*)partials_of(a, rows[i], min(item - rows[i] * columns, a.down.outputs - 1));
      float4 four = MANY_STREAMS ? partials[0] + partials[1] : partials[0];
      lowered[i] = (four.x + four.y) + (four.z + four.w);
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      int row = rows[i], column = first + i * ACTIVATION_THREADS - row * columns;
      float gate = sigmoid(lowered[i]);
      if (column < a.up.inputs)
        low_rank[row * low_rank_stride(a) + column] = to_half(column < a.rank ? lowered[i] * gate : 0);
      if (tile == 0 && column >= a.rank && column < a.down.outputs)
        a.inject[row * r.streams + column - a.rank] = 2 * gate;
    }
  }
}

// A block per tile of x. Each branch passes the first two barriers exactly once.
INLINE void mix_up(const Mixer& a, SliceSums<>& sums, int tile) {
  const Residual& r = a.residual;
  static SHARED half low_rank[BUILT_ROWS * MAX_RANK];
  auto terms = sums.at + PRODUCT_WAVES;  // the slices that the product leaves free
  int first_output = tile * TILE, wave = uniform(wave_index());
  int slices = r.streams > PRODUCT_WAVES / 2 ? 1 : 2, at = thread_index() % DECODE_SUMS, row = at / TILE;
  auto normed = [&](int stream) LAMBDA {
    int column = stream * r.width + first_output + at % TILE;
    return r.values[row * r.streams * r.width + column] * a.inverse_rms[row * r.streams + stream] *
           r.next_norm[column];
  };
  if (wave < r.streams) prefetch_tile(a.up, wave * r.width + first_output);
  await_earlier_kernels();
  if (wave < r.streams * slices) {
    bool waiting = true;
    auto wait_for_activation = [&]() LAMBDA {
      if (waiting) sync_shared(), sync_shared();
      waiting = false;
    };
    sums.put(wave,
             DecodeProduct(a.up, 0, (wave >> (slices - 1)) * r.width + first_output,
                           all_groups(a.up).part(wave & (slices - 1), slices),
                           rows_of(low_rank, low_rank_stride(a), 0, r.rows.fixed), wait_for_activation));
    wait_for_activation();
  } else if (wave < PRODUCT_WAVES) {
    sync_shared(), sync_shared();
  } else {
    if (wave == PRODUCT_WAVES) await_count(a.counts + DOWN_DONE, a.down_tiles * r.streams);
    sync_block();
    if (r.streams > 4) {
      activate<2, true>(a, tile, low_rank);
    } else {
      r.rows.fixed == 1 ? activate<2, false>(a, tile, low_rank) : activate<6, false>(a, tile, low_rank);
    }
    sync_shared();
    if (row < r.rows.fixed) {
      constexpr int STEP = ACTIVATION_THREADS / DECODE_SUMS;
      for (int s = thread_index() % ACTIVATION_THREADS / DECODE_SUMS; s < r.streams; s += 2 * STEP) {
        float one = normed(s), other = normed(min(s + STEP, r.streams - 1));
        terms[s][at] = one;
        terms[s + STEP][at] = other;
      }
    }
  }
  sync_shared();
  if (thread_index() == DECODE_THREADS - 1 && take_number(a.counts + UP_DONE) + 1 == r.width / TILE)
    a.counts[DOWN_DONE] = a.counts[UP_DONE] = 0;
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
#ifdef XORDER
  int block = block_x();
#else
  // The widest build has no other shared memory left.
  if (thread_index() == 0) sums.at[0][0] = take_number(a.counts + STARTED);
  sync_shared();
  int block = uniform(sums.at[0][0]);
  sync_shared();
  if (thread_index() == 0 && block + 1 == down_blocks + a.residual.width / TILE) a.counts[STARTED] = 0;
#endif
  if (block >= down_blocks) return mix_up(a, sums, block - down_blocks);
  int stream = uniform((block + 0.5f) * reciprocal(a.down_tiles));  // exact for so few, and cheaper than dividing
  mix_down(a, sums, block - stream * a.down_tiles, stream);
  sync_block();
  if (thread_index() == 0) announce(a.counts + DOWN_DONE);
}
