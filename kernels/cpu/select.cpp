// Penalties, then each row's best logits.
#include "select.h"

#include "pool.h"

OP(select, Select) {
  u32* heaps = pool.scratch<u32>(a.rows * a.count);
  pool.each(a.rows, [&](int row) {
    float* logits = a.logits + (i64)row * a.vocabulary;
    if (a.spans) {
      auto [begin, end] = PenaltyWindow(a.spans[row], row);
      for (int i = begin; i < end; i++) {
        if (int times = count_from_first(a.history, begin, end, i))
          logits[a.history[i]] = penalized(a.spans[row], logits[a.history[i]], times);
      }
    }
    int* ids = a.ids + row * a.count;
    select_largest(logits, a.vocabulary, a.count, heaps + row * a.count, ids);
    for (int i = 0; i < a.count; i++) a.values[row * a.count + i] = logits[ids[i]];
  });
}
