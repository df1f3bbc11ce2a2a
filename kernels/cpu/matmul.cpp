#include "matmul.h"

#include "../formats/formats.h"

Input* inputs_over(Pool& pool, const half* x, int stride, int width, int rows) {
  Input* inputs = pool.scratch<Input>(rows);
  auto* codes = pool.scratch<signed char>((i64)rows * width);
  float* scales = pool.scratch<float>((i64)rows * width / GROUP);
  for (i64 row = 0; row < rows; row++) {
    inputs[row] = {(half*)x + row * stride, codes + row * width, scales + row * width / GROUP};
  }
  return inputs;
}

void quantize(const Input& row, int width) {
  using float32 = Vector<float, GROUP>;
  using int32x32 = Vector<int, GROUP>;
  for (int group = 0; group < width / GROUP; group++) {
    auto halves = load<Vector<half, GROUP>>(row.halves + group * GROUP);
    // As integers a NaN is the largest magnitude, so it reaches the scale.
    half largest = bits<half>((short)__builtin_reduce_max(bits<Vector<short, GROUP>>(halves) & 0x7fff));
    float32 scaled = __builtin_convertvector(halves, float32) * (largest == 0 ? 0 : 127 / (float)largest);
    store(row.codes + group * GROUP, __builtin_convertvector(bits<int32x32>(scaled + ROUNDER), int8x32));
    row.scales[group] = (float)largest / 127;
  }
}

const Input* quantized(Pool& pool, const half* x, int stride, int width, int rows) {
  Input* inputs = inputs_over(pool, x, stride, width, rows);
  each_row(pool, rows, [&](int row) { quantize(inputs[row], width); });
  return inputs;
}

namespace {

// Far enough ahead to cover memory latency; hardware prefetchers stop at page edges.
constexpr int PREFETCH_BYTES = 2048;

// OUTPUTS weight rows, `step` rows apart, against ROWS inputs, all in registers.
template <class Format, int OUTPUTS, int ROWS>
INLINE void multiply_tile(const u8* weights, const Matrix& w, int step, const Input* rows, float* y) {
  float8 sums[OUTPUTS][ROWS] = {};
  for (size_t group = 0; group < (u32)w.inputs / GROUP; group++) {
    UNROLL for (int o = 0; o < OUTPUTS; o++) {
      size_t column = group * GROUP;
      FileBlock<Format> block(weights + (i64)o * step * w.row_bytes, column);
      __builtin_prefetch(block.start + PREFETCH_BYTES);
      if constexpr (Format::QUANTIZED) {
        int first = column % Format::WEIGHTS;
        int8x32 codes = bits<int8x32>(Format::template codes<8>(block, first)) - (signed char)Format::ZERO;
        float8 scale = broadcast(Format::scale(block, first));
        UNROLL for (int r = 0; r < ROWS; r++) {
          float8 dots =
              __builtin_convertvector(dot_quads(codes, load<int8x32>(rows[r].codes + column)), float8);
          sums[o][r] = multiply_add(dots, scale * rows[r].scales[group], sums[o][r]);
        }
      } else {
        UNROLL for (int i = 0; i < GROUP; i += 8) {
          float8 values = Format::values(block, i);
          UNROLL for (int r = 0; r < ROWS; r++)
            sums[o][r] = multiply_add(values, load8(rows[r].halves + column + i), sums[o][r]);
        }
      }
    }
  }
  UNROLL for (int o = 0; o < OUTPUTS; o++) {
    UNROLL for (int r = 0; r < ROWS; r++)
      y[r * BLOCK_OUTPUTS + o * step] = lanes_sum(sums[o][r]);
  }
}

// A tile takes one row from each half of the outputs, so memory is read as two long runs.
template <class Format, int ROWS>
__attribute__((noinline)) void multiply_strip(const u8* weights, const Matrix& w, int outputs,
                                              const Input* rows, float* y) {
  int step = outputs / 2;
  for (int o = 0; o < step; o++)
    multiply_tile<Format, 2, ROWS>(weights + (i64)o * w.row_bytes, w, step, rows, y + o);
  if (outputs % 2)
    multiply_tile<Format, 1, ROWS>(weights + (i64)(outputs - 1) * w.row_bytes, w, 0, rows, y + outputs - 1);
}

}  // namespace

void multiply(const Matrix& w, int expert, int first_output, int outputs, const Input* rows, int row_count,
              Block& y) {
  const u8* weights = w.data + expert * w.expert_bytes + (i64)first_output * w.row_bytes;
  with_format(w.format, [&]<class Format>(Format) {
    constexpr decltype(&multiply_strip<Format, 1>) STRIPS[] = {
        multiply_strip<Format, 1>, multiply_strip<Format, 2>, multiply_strip<Format, 3>,
        multiply_strip<Format, 4>};
    for (int row = 0; row < row_count; row += 4)
      STRIPS[min(row_count - row, 4) - 1](weights, w, outputs, rows + row, y[row]);
  });
}
