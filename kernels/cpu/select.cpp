// Penalties, then each row's best logits.
#include "select.h"

#include "pool.h"

OP(select, Select) {
  u32* heaps = pool.scratch<u32>(a.rows * a.count);
  pool.each(a.rows, [&](int row) {
    float* logits = a.logits + (i64)row * a.vocabulary;
    if (a.penalty) {
      const int* tokens = a.penalty->tokens;
      int end = a.penalty->known + row, begin = max(0, end - a.penalty->window);
      for (int i = begin; i < end; i++) {
        if (int times = count_from_first(tokens, begin, end, i))
          logits[tokens[i]] = penalized(*a.penalty, logits[tokens[i]], times);
      }
    }
    int* ids = a.ids + row * a.count;
    select_largest(logits, a.vocabulary, a.count, heaps + row * a.count, ids);
    for (int i = 0; i < a.count; i++) a.values[row * a.count + i] = logits[ids[i]];
  });
}
