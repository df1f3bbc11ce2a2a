// Penalties, then each row's best logits: first within slices of the vocabulary, then across them.
#include "select.h"

INLINE void penalize_slice(const Select& a, int row, float* logits, int first_id, int end_id) {
  static SHARED int tokens[MAX_PENALTY_WINDOW];
  Span span = a.spans[row];
  auto [begin, end] = PenaltyWindow(span, row);
  int count = end - begin;
  for (int i = thread_index(); i < count; i += SELECT_THREADS) tokens[i] = a.history[begin + i];
  sync_block();
  for (int i = thread_index(); i < count; i += SELECT_THREADS) {
    int token = tokens[i];
    if (token < first_id || token >= end_id) continue;
    if (int times = count_from_first(tokens, 0, count, i))
      logits[token] = penalized(span, logits[token], times);
  }
  sync_block();
}

// Grid: slices by rows. The last slice takes the remainder.
KERNEL(SELECT_THREADS) select_in_slices(Select a) {
  await_earlier_kernels();
  int row = block_y(), share = a.vocabulary / a.slices;
  int begin = block_x() * share, end = block_x() == a.slices - 1 ? a.vocabulary : begin + share;
  float* logits = a.logits + (i64)row * a.vocabulary;
  if (a.bias || a.masks) {
    for (int i = begin + thread_index(); i < end; i += SELECT_THREADS) adjust_logit(a, row, i);
    sync_block();
  }
  if (a.spans && a.spans[row].penalty_window) penalize_slice(a, row, logits, begin, end);
  int first_slot = (row * a.slices + block_x()) * a.count;
  select_largest(logits + begin, end - begin, a.count, [&](int slot, int i) LAMBDA {
    a.slice_ids[first_slot + slot] = begin + i;
    a.slice_logits[first_slot + slot] = logits[begin + i];
  });
}

// A block per row.
KERNEL(SELECT_THREADS) select_across_slices(Select a) {
  await_earlier_kernels();
  int row = block_x(), count = a.slices * a.count;
  select_largest(a.slice_logits + row * count, count, a.count, [&](int slot, int i) LAMBDA {
    a.ids[row * a.count + slot] = label_of(a, row, a.slice_ids[row * count + i]);
    a.values[row * a.count + slot] = a.slice_logits[row * count + i];
  });
}
