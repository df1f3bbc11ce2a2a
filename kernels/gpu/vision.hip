// A vision tower's ops on single rows. Each has a block for a row.
#include "../vision.h"

#include "columns.h"

KERNEL(PLAIN_THREADS) patches(Patches a) {
  Patch patch(a.grid, block_x());
  each_column(a.side * a.side, [&](int at) LAMBDA { read_pixel(a, block_x(), patch, at); });
}

KERNEL(PLAIN_THREADS) places(Places a) {
  Place place(a, Patch(a.grid, block_x()));
  each_column(a.width,
              [&](int column) LAMBDA { a.x[(i64)block_x() * a.width + column] += place.at(a, column); });
}

KERNEL(PLAIN_THREADS) sum_rows(SumRows a) {
  each_column(a.width, [&](int column) LAMBDA { sum_rows(a, block_x(), column); });
}

KERNEL(PLAIN_THREADS) picture_rows(PictureRows a) {
  auto* source = at_address<const float4>(a.sources[block_x()]);
  if (!source) return;
  each_column(a.width / 4, [&](int i) LAMBDA {
    float4 values = source[i];
    for (int copy = 0; copy < a.copies; copy++)
      ((float4*)a.target)[((i64)block_x() * a.copies + copy) * (a.width / 4) + i] = values;
  });
}
