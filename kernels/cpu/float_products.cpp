// Encoders' products, and a vision tower's attention. They have many rows, whose outliers 8 bits would not
// hold, so both sides are widened to floats and multiplied in tiles that fill the registers.
#include "../formats/formats.h"
#include "../vision.h"
#include "matmul.h"

namespace {

constexpr int PANEL = 16;  // columns
#if defined(__AVX512F__)
constexpr int STRIP = 12;  // rows
#else
constexpr int STRIP = 6;
#endif
using Panel = Vector<float, PANEL>;

// y[STRIP, PANEL] = x[STRIP, depth] * panel[depth, PANEL], added to y if it `continues`. Only `rows` are
// kept.
template <int X_STRIDE>
INLINE void multiply_panel(const float (&x)[STRIP][X_STRIDE], const float* panel, int depth, float* y,
                           i64 y_stride, bool continues, int rows = STRIP) {
  Panel sums[STRIP] = {};
  _Pragma("unroll 4") for (int i = 0; i < depth; i++) {
    Panel right = load<Panel>(panel + i * PANEL);
    UNROLL for (int row = 0; row < STRIP; row++)
      sums[row] = multiply_add<Panel>(x[row][i], right, sums[row]);
  }
  UNROLL for (int row = 0; row < STRIP; row++) {
    if (row < rows)
      store(y + row * y_stride, continues ? load<Panel>(y + row * y_stride) + sums[row] : sums[row]);
  }
}

// Rows past `rows` repeat the last.
template <int X_STRIDE>
INLINE void widen_strip(float (&x)[STRIP][X_STRIDE], const half* from, i64 stride, int rows, int depth,
                        float scale) {
  for (int row = 0; row < STRIP; row++) {
    for (int i = 0; i < depth; i += 8)
      store(x[row] + i, load8(from + min(row, rows - 1) * stride + i) * scale);
  }
}

// A task's weights stay in the second cache, and a strip of its inputs in the first.
constexpr int TASK_PANELS = 8, DEPTH = 384;

void pack_weights(const Matrix& w, int first_output, int outputs, int first, int depth, float* panels) {
  with_format(w.format, [&]<class Format>(Format) {
    for (int output = 0; output < outputs; output++) {
      const u8* row = w.data + (i64)(first_output + output) * w.row_bytes;
      float* target = panels + output / PANEL * DEPTH * PANEL + output % PANEL;
      _Pragma("nounroll") for (int i = 0; i < depth; i += 8) {
        float8 values = dequantize<Format>(FileBlock<Format>(row, (first + i) / GROUP), first + i);
        UNROLL for (int j = 0; j < 8; j++)
          target[(i + j) * PANEL] = values[j];
      }
    }
  });
}

constexpr int KEY_RUN = 256, TASK_STRIPS = 8;

INLINE int padded_size(const PatchAttention& a) { return divide_up(a.size, PANEL) * PANEL; }

// Part 0 is a head's queries, 1 its keys and 2 its values.
INLINE half* head_of(const PatchAttention& a, int part, int head, i64 row) {
  i64 at = (i64)(head + (part == 2) * a.heads) * patch_count(a.grid) + row;
  return (part ? a.keys : a.queries) + at * padded_size(a);
}

// A strip of queries on its way through the keys.
struct Attending {
  float queries[STRIP][PADDED_PATCH_HEAD], sums[STRIP][PADDED_PATCH_HEAD], largest[STRIP], total[STRIP];

  // Turns a row's scores into weights, under its running maximum.
  INLINE void soften(int row, float* scores, int count, int size) {
    int whole = divide_up(count, PANEL) * PANEL;
    for (int i = count; i < whole; i++) scores[i] = -INFINITE;
    float8 tops = largest[row], totals = 0;
    for (int i = 0; i < whole; i += 8) tops = load8(scores + i) > tops ? load8(scores + i) : tops;
    float top = __builtin_reduce_max(tops), factor = exponential(largest[row] - top);
    for (int i = 0; i < whole; i++) scores[i] = exponential(scores[i] - top);
    for (int i = 0; i < whole; i += 8) totals += load8(scores + i);
    for (int i = 0; i < size; i++) sums[row][i] *= factor;
    largest[row] = top, total[row] = total[row] * factor + lanes_sum(totals);
  }
};

}  // namespace

static void multiply_part(Pool& pool, const Linear& a, const Matrix& w, float* y) {
  int width = a.weights.outputs, rows = count_of(a.rows), columns = divide_up(w.outputs, TASK_PANELS * PANEL);
  int task_rows = divide_up(rows, divide_up(3 * pool.threads(), columns) * STRIP) * STRIP;
  pool.each(columns * divide_up(rows, task_rows), [&](int task) {
    int first_output = task % columns * TASK_PANELS * PANEL, begin = task / columns * task_rows;
    int outputs = min(TASK_PANELS * PANEL, w.outputs - first_output), end = min(begin + task_rows, rows);
    alignas(64) float panels[TASK_PANELS * DEPTH * PANEL], x[STRIP][DEPTH];
    for (int first = 0; first < w.inputs; first += DEPTH) {
      int depth = min(DEPTH, w.inputs - first);
      pack_weights(w, first_output, outputs, first, depth, panels);
      for (i64 row = begin; row < end; row += STRIP) {
        widen_strip(x, a.x + row * w.inputs + first, w.inputs, end - row, depth, a.scale);
        for (int output = 0; output < outputs; output += PANEL) {
          multiply_panel(x, panels + output * DEPTH, depth, y + row * width + first_output + output, width,
                         first, end - row);
        }
      }
    }
  });
}

OP(float_linear, Linear) {
  float* y = a.y;
  for (int i = 0; i < a.weights.count; y += a.weights.part[i++].outputs)
    multiply_part(pool, a, a.weights.part[i], y);
}

OP(split_heads, PatchAttention) {
  each_row(pool, patch_count(a.grid), [&](i64 row) {
    Patch patch(a.grid, row);
    int size = a.size;
    for (int part = 0; part < 3; part++) {
      for (int head = 0; head < a.heads; head++) {
        float values[MAX_PATCH_HEAD], scale = part ? 1 : a.scale;
        const float *x = a.projected[part] + row * a.stride + head * size, *bias = a.bias[part];
        for (int i = 0; i < size; i += 8)
          store(values + i, load8(x + i) + (bias ? load8(bias + head * size + i) : 0));
        if (a.norm[0]) scale *= inverse_rms(values, size, a.eps);
        for (int i = 0; part < 2 && a.norm[0] && i < size; i++) values[i] *= a.norm[part][i];
        for (int pair = 0; part < 2 && a.angles && pair < 2; pair++) {
          QuarterTurn turn(a, patch, pair);
          for (int i = 0; i < size / 4; i++) turn(values, i);
        }
        for (int i = 0; i < padded_size(a); i += 8)
          store(head_of(a, part, head, row) + i, to_halves(i < size ? load8(values + i) * scale : 0));
      }
    }
    for (int i = a.heads * size; i < a.y_stride; i++) a.y[row * a.y_stride + i] = 0;
  });
}

OP(attend_patches, PatchAttention) {
  int rows = patch_count(a.grid), padded = padded_size(a), whole = divide_up(rows, PANEL) * PANEL;
  // One head's, as panels: of PANEL keys by their dimensions, and of PANEL dimensions by all the values.
  float *keys = pool.scratch<float>((i64)whole * padded), *values = pool.scratch<float>((i64)whole * padded);
  for (int head = 0; head < a.heads; head++) {
    pool.each(divide_up(whole, KEY_RUN), [&](int run) {
      for (i64 row = run * KEY_RUN; row < min(whole, (run + 1) * KEY_RUN); row++) {
        const half *key = head_of(a, 1, head, min<i64>(row, rows - 1)),
                   *value = head_of(a, 2, head, min<i64>(row, rows - 1));
        for (int i = 0; i < padded; i++) keys[(row / PANEL * padded + i) * PANEL + row % PANEL] = key[i];
        for (int i = 0; i < padded; i += 8)
          store(values + (i / PANEL * whole + row) * PANEL + i % PANEL, load8(value + i));
      }
    });
    pool.each(divide_up(rows, TASK_STRIPS * STRIP), [&](int task) {
      int begin = task * TASK_STRIPS * STRIP, strips = min(TASK_STRIPS, divide_up(rows - begin, STRIP));
      alignas(64) Attending all[TASK_STRIPS] = {};
      alignas(64) float scores[STRIP][KEY_RUN];
      for (int strip = 0; strip < strips; strip++) {
        int row = begin + strip * STRIP;
        widen_strip(all[strip].queries, head_of(a, 0, head, row), padded, rows - row, padded, 1);
        for (float& largest : all[strip].largest) largest = -FLOAT_MAX;
      }
      for (i64 first = 0; first < rows; first += KEY_RUN) {
        int count = min<int>(KEY_RUN, rows - first);
        for (Attending* own = all; own < all + strips; own++) {
          for (int key = 0; key < count; key += PANEL)
            multiply_panel(own->queries, keys + (first + key) * padded, a.size, scores[0] + key, KEY_RUN,
                           false);
          for (int row = 0; row < STRIP; row++) own->soften(row, scores[row], count, padded);
          for (i64 i = 0; i < padded; i += PANEL)
            multiply_panel(scores, values + i * whole + first * PANEL, count, own->sums[0] + i,
                           PADDED_PATCH_HEAD, true);
        }
      }
      for (i64 at = 0; at < min(strips * STRIP, rows - begin); at++) {
        const Attending& own = all[at / STRIP];
        for (int i = 0; i < a.size; i += 8) {
          store(a.y + (begin + at) * a.y_stride + head * a.size + i,
                to_halves(load8(own.sums[at % STRIP] + i) / own.total[at % STRIP]));
        }
      }
    });
  }
}
