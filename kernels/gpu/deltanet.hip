// Gated DeltaNet for decode, in one launch: a block per row that saves its inputs, and a block per value head
// for each of up to DELTANET_SEQUENCES sequences at a time.
#include "deltanet.h"

// The ring is long enough that no slot in use is overwritten.
INLINE void save_inputs(const Ring& inputs, int row, int threads) {
  Span span = inputs.table.spans[row];
  const float* source = inputs.rows + row * inputs.stride;
  float* target = RingView(inputs, span).slot(position_of(span, row));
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
INLINE void run_head(const DeltaNet& a, const Span& span, int head) {
  constexpr int THREADS = StateShare<SIZE>::THREADS, BATCH = SIZE > 128 ? 8 : 16;  // as shared memory allows
  static SHARED Prepared<SIZE> prepared[BATCH];
  static SHARED float attended[DECODE_ROWS][SIZE];
  int rows = span.rows, first = span.position, start = first - span.replay;
  RingView saved(a.inputs, span);
  StateShare<SIZE> state(a, span, head, from_here(thread_index()));
  Output<SIZE> output(a, a.inputs.rows, span.first_row + min(wave_index(), rows - 1), head);
  _Pragma("nounroll") for (int batch = start; batch < first + rows; batch += BATCH) {
    int count = min(BATCH, first + rows - batch);
    int replayed = min(max(first - batch, 0), count);  // these need no query, so queries come last
    _Pragma("nounroll") for (int i = wave_index(); i < count * PART_COUNT - replayed; i += THREADS / WAVE) {
      int row = i < 2 * count ? i / 2 : i - 2 * count + replayed, part = i < 2 * count ? KEY + i % 2 : QUERY;
      prepare(a, saved, batch + row, head, part, prepared[row]);
    }
    sync_shared();
    if (batch == 0) state.clear();
    _Pragma("nounroll") for (int position = batch; position < batch + count; position++) {
      const Prepared<SIZE>& row = prepared[position - batch];
      auto delta = position < first ? state.template deltas<false>(row)
                                    : state.template deltas<true>(row, attended[position - first]);
      if (position + 1 == first + rows) break;
      state.apply(row.parts[KEY], row.decay, delta);
      if (a.eight_bit) state.round_to_bytes();
      if (position + 1 == first) state.store(a);
    }
    sync_shared();
  }
  _Pragma("nounroll") for (int row = wave_index(); row < rows; row += THREADS / WAVE) {
    // The largest state leaves no registers to fetch it early.
    if (SIZE > 128 || row != wave_index()) output = {a, a.inputs.rows, span.first_row + row, head};
    output.write(attended[row], a.eps);
  }
}

template <int SIZE>
INLINE void deltanet(const DeltaNet& a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  const RowTable& table = a.inputs.table;
  int rows = table.rows.fixed, block = block_x() - rows;
  if (block < 0) return save_inputs(a.inputs, block_x(), StateShare<SIZE>::THREADS);
  static_assert(DELTANET_SEQUENCES == 2);
  bool mine = block < a.value_heads;  // every other sequence
  int head = mine ? block : block - a.value_heads;
  _Pragma("nounroll") for (int row = 0; row < rows; mine = !mine) {
    Span span = table.spans[row];
    if (mine) run_head<SIZE>(a, span, head);
    row = uniform(end_row(span));
  }
}

LEAN_KERNEL(DELTANET_THREADS, 1) deltanet_64(DeltaNet a) { deltanet<64>(a); }
LEAN_KERNEL(DELTANET_THREADS, 1) deltanet_128(DeltaNet a) { deltanet<128>(a); }
LEAN_KERNEL(DELTANET_THREADS, 1) deltanet_256(DeltaNet a) { deltanet<256>(a); }
