// Ops that move or re-encode data.
#include "../formats/formats.h"
#include "matmul.h"

OP(copy, Copy) { __builtin_memcpy(a.target, a.source, a.cells * sizeof(Words<4>)); }

OP(weigh, Residual) {}  // The CPU folds no norm.

OP(tap, Tap) {
  for (i64 row = 0; row < count_of(a.table.rows); row++) {
    const float* source = a.residual + row * a.width;
    if (keeps_tap(a, row)) __builtin_memcpy(tap_slot(a, row), source, a.width * sizeof(float));
    if (a.chunk) __builtin_memcpy(a.chunk + row * a.width, source, a.width * sizeof(float));
  }
}

OP(expand, Expand) {
  each_row(pool, count_of(a.rows), [&](int row) {
    for (int part = 0; part < a.parts; part++) {
      for (int column = 0; column < a.part_width; column += 8) expand_eight(a, row, part, column);
    }
  });
}

OP(requantize, Requantize) {
  const Matrix& w = a.source;
  each_row(pool, *a.count, [&](int change) {
    i64 entry = a.changes[2 * change], row = a.tokens[entry] = a.changes[2 * change + 1];
    u8* target = a.target + entry * (w.inputs / GROUP) * Q4_0::BYTES;
    for (int column = 0; column < w.inputs; column += GROUP, target += Q4_0::BYTES) {
      float8 weights[GROUP / 8] = {};
      with_format(w.format, [&]<class Format>(Format) {
        FileBlock<Format> block(w.data + row * w.row_bytes, column / GROUP);
        for (int i = 0; i < GROUP / 8; i++) weights[i] = dequantize<Format>(block, column + 8 * i);
      });
      Q4_0::encode(weights, target);
    }
  });
}
