// Gated DeltaNet for prefill, position by position: for an 8-bit state, which is rounded after each, and for
// heads too large for deltanet_chunks.hip. The convolution and the output run over all positions at once. The
// recurrence runs over all value columns at once, since no column reads another.
#include "deltanet.h"

static_assert(SCAN_ROWS <= DELTANET_CHUNK);

// The last batch of a scan reads past its rows.
template <int SIZE>
INLINE Prepared<SIZE>* prepared_rows(const DeltaNet& a, int head) {
  return (Prepared<SIZE>*)a.prepared + (i64)head * (a.inputs.table.spans->rows + SCAN_ROWS);
}

// Grid: heads by positions, and a wave per part.
template <int SIZE>
INLINE void prepare_rows(const DeltaNet& a) {
  Span span = *a.inputs.table.spans;
  prepare(a, {a.inputs, span}, span.position + block_y(), block_x(), wave_index(),
          prepared_rows<SIZE>(a, block_x())[block_y()]);
}

// Grid: shares of a head's columns, by heads.
template <int SIZE>
INLINE void scan(const DeltaNet& a) {
  constexpr int QUADS = SCAN_ROWS * sizeof(Prepared<SIZE>) / sizeof(float4);
  static SHARED Prepared<SIZE> batch[SCAN_ROWS];
  Span span = *a.inputs.table.spans;
  int head = block_y(), count = span.rows;
  const Prepared<SIZE>* prepared = prepared_rows<SIZE>(a, head);
  StateShare<SIZE> state(a, span, head, block_x() * SCAN_THREADS + thread_index());
  if (span.position == 0) state.clear();
  _Pragma("nounroll") for (int first = 0; first < count; first += SCAN_ROWS) {
    const float4* source = (const float4*)(prepared + first);
    _Pragma("unroll 4") for (int i = thread_index(); i < QUADS; i += SCAN_THREADS)((float4*)batch)[i] =
        source[i];
    sync_shared();
    _Pragma("nounroll") for (int i = 0; i < min(SCAN_ROWS, count - first); i++) {
      float* attended = a.attended + ((i64)(first + i) * a.value_heads + head) * SIZE;
      state.apply(batch[i], state.template deltas<true>(batch[i], attended));
      if (a.eight_bit) state.round_to_bytes();
    }
    sync_shared();
  }
  state.store(a);
}

// A wave per row and head.
template <int SIZE>
INLINE void write_outputs(const DeltaNet& a) {
  int at = block_x() * (PLAIN_THREADS / WAVE) + wave_index();
  if (at >= count_of(a.inputs.table.rows) * a.value_heads) return;
  Output<SIZE>(a, at / a.value_heads, at % a.value_heads).write(a.attended + (i64)at * SIZE, a.eps);
}

#define KERNELS_FOR(SIZE)                                                                 \
  KERNEL(PART_COUNT* WAVE) deltanet_prepare_##SIZE(DeltaNet a) { prepare_rows<SIZE>(a); } \
  KERNEL(SCAN_THREADS) deltanet_scan_##SIZE(DeltaNet a) { scan<SIZE>(a); }                \
  KERNEL(PLAIN_THREADS) deltanet_output_##SIZE(DeltaNet a) { write_outputs<SIZE>(a); }

KERNELS_FOR(64)
KERNELS_FOR(128)
KERNELS_FOR(256)
