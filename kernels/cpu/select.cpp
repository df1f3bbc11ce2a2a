// Penalties, each row's best logits, and a draft's draw from them.
#include "select.h"

#include "../chain.h"
#include "pool.h"
#include "simd.h"

OP(select, Select) {
  u32* heaps = pool.scratch<u32>(a.rows * a.count);
  pool.each(a.rows, [&](int row) {
    float* logits = a.logits + (i64)row * a.vocabulary;
    for (int i = 0; (a.bias || a.masks) && i < a.vocabulary; i++) adjust_logit(a, row, i);
    if (a.spans) {
      auto [begin, end] = PenaltyWindow(a.spans[row], row);
      for (int i = begin; i < end; i++) {
        if (int times = count_from_first(a.history, begin, end, i))
          logits[a.history[i]] = penalized(a.spans[row], logits[a.history[i]], times);
      }
    }
    int* ids = a.ids + row * a.count;
    select_largest(logits, a.vocabulary, a.count, heaps + row * a.count, ids);
    for (int i = 0; i < a.count; i++)
      a.values[row * a.count + i] = logits[ids[i]], ids[i] = label_of(a, row, ids[i]);
  });
}

OP(chain_step, ChainStep) {
  float logits[DRAFT_CANDIDATES], waits[DRAFT_CANDIDATES];
  int* ids = a.chain->ids + a.step * DRAFT_CANDIDATES;
  for (int candidate = 0; candidate < DRAFT_CANDIDATES; candidate++) {
    int token = ids[candidate] = a.tokens[a.entries[candidate]], times = 0;
    for (int i = history_begin(a); i < history_end(a); i++) times += a.chain->history[i] == token;
    logits[candidate] = chain_logit(a, candidate, times);
    waits[candidate] = -__builtin_logf(token_uniform(a.chain->keys[a.step], token));
    a.chain->logits[a.step * DRAFT_CANDIDATES + candidate] = a.logits[candidate];
  }
  if (!a.next_row) return;
  int drawn = drawn_candidate(a, logits, waits, [](float x) { return exponential(x); });
  a.chain->history[history_end(a)] = ids[drawn];
  __builtin_memcpy(a.next_row, a.embeddings + (i64)a.entries[drawn] * a.row_bytes, a.row_bytes);
}
