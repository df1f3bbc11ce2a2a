#include "matmul.h"

#include "../formats/formats.h"

Input* inputs_over(Pool& pool, const half* x, int stride, int width, int rows) {
  Input* inputs = pool.scratch<Input>(rows);
  int scale_bytes = divide_up(width / GROUP * sizeof(float), GROUP) * GROUP, row_bytes = scale_bytes + width;
  auto* bytes = pool.scratch<signed char>((i64)rows * row_bytes);
  for (i64 row = 0; row < rows; row++)
    inputs[row] = {(half*)x + row * stride, bytes + row * row_bytes + scale_bytes};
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
    Input::scale(row.codes, group) = (float)largest / 127;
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

template <class V>
INLINE auto side_by_side(V low, V high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

// Two weight rows against ROWS inputs. Each weight row has half of every vector, which halves the float work.
template <class Format, int ROWS>
INLINE void multiply_pair(const u8* one, const u8* other, int inputs, const Input* rows, float* y_one,
                          float* y_other) {
  float8 sums[ROWS] = {};
  signed char* x[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++)
    x[r] = rows[r].codes;
  for (size_t group = 0; group < (u32)inputs / GROUP; group++) {
    size_t column = group * GROUP;
    int first = column % Format::WEIGHTS;
    FileBlock<Format> a(one, column), b(other, column);
    __builtin_prefetch(a.start + PREFETCH_BYTES);
    __builtin_prefetch(b.start + PREFETCH_BYTES);
    if constexpr (Format::QUANTIZED) {
      auto codes = [&](int at) LAMBDA {
        return bits<int8x32>(
                   side_by_side(Format::template codes<4>(a, at), Format::template codes<4>(b, at))) -
               (signed char)Format::ZERO;
      };
      int8x32 early = codes(first), late = codes(first + GROUP / 2);
      float8 scales = widen_pair(Format::scale(a, first), Format::scale(b, first));
      UNROLL for (int r = 0; r < ROWS; r++) {
        auto twice = [&](size_t at) LAMBDA {
          return bits<int8x32>(side_by_side(load<Words<4>>(x[r] + at), load<Words<4>>(x[r] + at)));
        };
        int32x8 dots = dot_quads(early, twice(column)) + dot_quads(late, twice(column + GROUP / 2));
        sums[r] =
            multiply_add(__builtin_convertvector(dots, float8), scales * Input::scale(x[r], group), sums[r]);
      }
    } else {
      UNROLL for (int i = 0; i < GROUP; i += 8) {
        float8 from_a = Format::values(a, i), from_b = Format::values(b, i);
        float8 early = side_by_side<float4>(from_a.lo, from_b.lo),
               late = side_by_side<float4>(from_a.hi, from_b.hi);
        UNROLL for (int r = 0; r < ROWS; r++) {
          float8 v = load8(rows[r].halves + column + i);
          sums[r] +=
              multiply_add(early, side_by_side<float4>(v.lo, v.lo), late * side_by_side<float4>(v.hi, v.hi));
        }
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    float8 pairs = sums[r] + sums[r].s23016745, totals = pairs + pairs.s10325476;
    y_one[r * BLOCK_OUTPUTS] = totals[0];
    y_other[r * BLOCK_OUTPUTS] = totals[4];
  }
}

// A pair takes one weight row from each half of the outputs, so that memory is read as two long runs.
template <class Format, int ROWS>
__attribute__((noinline)) void multiply_strip(const u8* weights, const Matrix& w, int outputs,
                                              const Input* rows, float* y) {
  for (i64 one = 0, other = outputs / 2; other < outputs; one++, other++) {
    multiply_pair<Format, ROWS>(weights + one * w.row_bytes, weights + other * w.row_bytes, w.inputs, rows,
                                y + one, y + other);
  }
}

template <class Format, int ROWS = DECODE_ROWS>
INLINE void multiply_some(const u8* weights, const Matrix& w, int outputs, const Input* rows, int count,
                          float* y) {
  if (count >= ROWS) return multiply_strip<Format, ROWS>(weights, w, outputs, rows, y);
  if constexpr (ROWS > 1) multiply_some<Format, ROWS - 1>(weights, w, outputs, rows, count, y);
}

}  // namespace

void multiply(const Matrix& w, int expert, int first_output, int outputs, const Input* rows, int row_count,
              Block& y) {
  const u8* weights = w.data + expert * w.expert_bytes + (i64)first_output * w.row_bytes;
  with_format(w.format, [&]<class Format>(Format) {
    for (int row = 0; row < row_count; row += DECODE_ROWS)
      multiply_some<Format>(weights, w, outputs, rows + row, row_count - row, y[row]);
  });
}
