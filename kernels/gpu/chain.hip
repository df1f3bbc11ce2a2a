// Hands one draft step's candidates to the host, draws one, and makes its embedding the next step's input.
#include "../chain.h"

#include "math.h"

// One block, with a wave per candidate.
KERNEL(DRAFT_CANDIDATES * WAVE) chain_step(ChainStep a) {
  static SHARED float logits[DRAFT_CANDIDATES], waits[DRAFT_CANDIDATES];
  static SHARED int drawn;
  await_earlier_kernels();
  int candidate = wave_index(), token = a.tokens[a.entries[candidate]], times = 0;
  u64 key = a.chain->keys[a.step];
  for (int i = history_begin(a) + lane_index(); i < history_end(a); i += WAVE)
    times += a.chain->history[i] == token;
  float logit = chain_logit(a, candidate, lanes_sum(times));
  if (lane_index() == 0) {
    logits[candidate] = logit;
    waits[candidate] = -fast_log2(token_uniform(key, token));
    a.chain->ids[a.step * DRAFT_CANDIDATES + candidate] = token;
    a.chain->logits[a.step * DRAFT_CANDIDATES + candidate] = a.logits[candidate];
  }
  if (!a.next_row) return;
  sync_shared();
  if (thread_index() == 0) drawn = drawn_candidate(a, logits, waits, [](float x) LAMBDA { return exp(x); });
  sync_shared();
  if (candidate == drawn && lane_index() == 0) a.chain->history[history_end(a)] = token;
  auto* row = (const unsigned short*)(a.embeddings + (i64)a.entries[drawn] * a.row_bytes);
  _Pragma("unroll 8") for (int i = thread_index(); i < a.row_bytes / 2;
                           i += DRAFT_CANDIDATES * WAVE)((unsigned short*)a.next_row)[i] = row[i];
}
