// A vision tower's ops on single rows.
#include "../vision.h"

#include "matmul.h"

OP(patches, Patches) {
  each_row(pool, patch_count(a.grid), [&](int row) {
    Patch patch(a.grid, row);
    for (int at = 0; at < a.side * a.side; at++) read_pixel(a, row, patch, at);
  });
}

OP(places, Places) {
  each_row(pool, patch_count(a.grid), [&](i64 row) {
    const Places own = a;  // which no value can alias, so that the loop is vectorised
    Place place(own, Patch(own.grid, row));
    for (int column = 0; column < own.width; column++)
      own.x[row * own.width + column] += place.at(own, column);
  });
}

OP(sum_rows, SumRows) {
  each_row(pool, a.rows, [&](int row) {
    for (int column = 0; column < a.width; column++) sum_rows(a, row, column);
  });
}

OP(picture_rows, PictureRows) {
  for (i64 at = 0; at < count_of(a.rows) * a.copies; at++) {
    if (auto* source = at_address<const float>(a.sources[at / a.copies]))
      __builtin_memcpy(a.target + at * a.width, source, a.width * sizeof(float));
  }
}
