// Gated DeltaNet for decode, in one launch: a block per value head, then a block per row that saves its
// inputs.
#include "deltanet.h"

// The ring is long enough that no slot in use is overwritten.
INLINE void save_inputs(const History& inputs, int row, int threads) {
  const float* source = inputs.rows + row * inputs.stride;
  float* target = ring_slot(inputs, inputs.cursor->position + row);
  constexpr int IN_FLIGHT = 24;
  for (int first = thread_index(); first < inputs.width; first += IN_FLIGHT * threads) {
    float values[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      values[i] = source[min(first + i * threads, inputs.width - 1)];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + i * threads < inputs.width) target[first + i * threads] = values[i];
    }
  }
}

template <int SIZE>
INLINE void deltanet(const DeltaNet& a) {
  constexpr int THREADS = StateShare<SIZE>::THREADS, BATCH = SIZE > 128 ? DECODE_ROWS : 2 * DECODE_ROWS;
  static SHARED Prepared<SIZE> prepared[BATCH];
  static SHARED float attended[DECODE_ROWS][SIZE];
  int head = block_x(), rows = a.inputs.row_count;
  if (head >= a.value_heads) return save_inputs(a.inputs, head - a.value_heads, THREADS);
  int first = a.inputs.cursor->position, start = first - a.inputs.cursor->replay;
  StateShare<SIZE> state(a, head, thread_index());
  Output<SIZE> output(a, min(wave_index(), rows - 1), head);
  _Pragma("nounroll") for (int batch = start; batch < first + rows; batch += BATCH) {
    int count = min(BATCH, first + rows - batch);
    int replayed = min(max(first - batch, 0), count);  // these need no query, so queries come last
    _Pragma("nounroll") for (int i = wave_index(); i < count * PART_COUNT - replayed; i += THREADS / WAVE) {
      int row = i < 2 * count ? i / 2 : i - 2 * count + replayed, part = i < 2 * count ? KEY + i % 2 : QUERY;
      prepare(a, first, batch + row, head, part, prepared[row]);
    }
    sync_shared();
    if (batch == 0) state.clear();
    _Pragma("nounroll") for (int position = batch; position < batch + count; position++) {
      const Prepared<SIZE>& row = prepared[position - batch];
      auto delta = position < first ? state.template deltas<false>(row)
                                    : state.template deltas<true>(row, true, attended[position - first]);
      if (position + 1 == first + rows) break;
      state.apply(row, delta);
      if (a.state_scales) state.round_to_bytes();
      if (position + 1 == first) state.store(a);
    }
    sync_shared();
  }
  if (SIZE > 128) output = {a, min(wave_index(), rows - 1), head};  // no registers to fetch it early
  if (wave_index() < rows) output.write(attended[wave_index()], a.eps);
}

LEAN_KERNEL(DELTANET_THREADS, 1) deltanet_64(DeltaNet a) { deltanet<64>(a); }
LEAN_KERNEL(DELTANET_THREADS, 1) deltanet_128(DeltaNet a) { deltanet<128>(a); }
LEAN_KERNEL(DELTANET_THREADS, 1) deltanet_256(DeltaNet a) { deltanet<256>(a); }
