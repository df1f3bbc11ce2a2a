// For kernels that have a block of PLAIN_THREADS for each row.
#pragma once

#include "math.h"

INLINE void each_column(int count, auto work) {
  _Pragma("unroll 2") for (int column = thread_index(); column < count; column += PLAIN_THREADS) work(column);
}
