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
constexpr int PREFETCH_BYTES = 1024, LINE_BYTES = 64;

// Four weight rows share every vector, two lanes each. The float work on a group is then done once for all
// four.
constexpr int QUAD = 4;
using Longs = Vector<u64, QUAD>;

template <class Format, int ROWS>
INLINE void add_codes(const FileBlock<Format> (&blocks)[QUAD], size_t group, signed char* const (&x)[ROWS],
                      float8 (&sums)[ROWS]) {
  size_t column = group * GROUP;
  int first = column % Format::WEIGHTS;
  int32x8 dots[ROWS] = {};
  UNROLL for (int at = 0; at < GROUP; at += 16) {
    auto sixteen = [&](int i) LAMBDA {
      return bits<Vector<u64, 2>>(Format::template codes<4>(blocks[i], first + at));
    };
    Longs even = __builtin_shufflevector(sixteen(0), sixteen(2), 0, 1, 2, 3);
    Longs odd = __builtin_shufflevector(sixteen(1), sixteen(3), 0, 1, 2, 3);
    Longs eights[] = {__builtin_shufflevector(even, odd, 0, 4, 2, 6),
                      __builtin_shufflevector(even, odd, 1, 5, 3, 7)};
    UNROLL for (int i = 0; i < 2; i++) {
      int8x32 codes = bits<int8x32>(eights[i]) - (signed char)Format::ZERO;
      UNROLL for (int r = 0; r < ROWS; r++)
        dots[r] += dot_quads(codes, bits<int8x32>(Longs(load<u64>(x[r] + column + at + 8 * i))));
    }
  }
  Vector<unsigned short, QUAD> halves;
  UNROLL for (int i = 0; i < QUAD; i++)
    halves[i] = bits<unsigned short>(Format::scale(blocks[i], first));
  float8 scales = __builtin_convertvector(
      bits<half8>(__builtin_shufflevector(halves, halves, 0, 0, 1, 1, 2, 2, 3, 3)), float8);
  UNROLL for (int r = 0; r < ROWS; r++) {
    sums[r] =
        multiply_add(__builtin_convertvector(dots[r], float8), scales * Input::scale(x[r], group), sums[r]);
  }
}

template <class Format, int ROWS>
INLINE void multiply_quad(const u8* const (&weights)[QUAD], int inputs, const Input* rows,
                          float4 (&y)[ROWS]) {
  float8 sums[ROWS] = {};
  signed char* x[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++)
    x[r] = rows[r].codes;
  for (size_t group = 0; group < (u32)inputs / GROUP; group++) {
    size_t column = group * GROUP;
    FileBlock<Format> blocks[] = {
        {weights[0], column}, {weights[1], column}, {weights[2], column}, {weights[3], column}};
    UNROLL for (auto block : blocks)
      __builtin_prefetch(block.start + PREFETCH_BYTES);
    add_codes(blocks, group, x, sums);
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    y[r] = sums[r].even + sums[r].odd;
}

template <class Format, int ROWS>
INLINE void multiply_floats(const u8* weights, int inputs, const Input* rows, float* y) {
  float8 sums[ROWS][2] = {};
  for (size_t column = 0; column < (u32)inputs; column += GROUP) {
    FileBlock<Format> block(weights, column);
    __builtin_prefetch(block.start + PREFETCH_BYTES);
    UNROLL for (int i = 0; i < GROUP / 8; i++) {
      float8 values = Format::values(block, 8 * i);
      UNROLL for (int r = 0; r < ROWS; r++)
        sums[r][i % 2] = multiply_add(values, load8(rows[r].halves + column + 8 * i), sums[r][i % 2]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    y[r * BLOCK_OUTPUTS] = lanes_sum(sums[r][0] + sums[r][1]);
}

// A quad takes one weight row from each quarter of the outputs, so that memory is read as four long runs.
template <class Format, int ROWS>
__attribute__((noinline)) void multiply_strip(const u8* weights, const Matrix& w, int outputs,
                                              const Input* rows, float* y) {
  if constexpr (Format::QUANTIZED) {
    int quarter = divide_up(outputs, QUAD);
    for (int byte = 0; byte < PREFETCH_BYTES; byte += LINE_BYTES) {
      UNROLL for (int i = 0; i < QUAD; i++)
        __builtin_prefetch(weights + (i64)i * quarter * w.row_bytes + byte);
    }
    for (int first = 0; first < quarter; first++) {
      auto output = [&](int i) { return min(first + i * quarter, outputs - 1); };
      const u8* starts[QUAD];
      UNROLL for (int i = 0; i < QUAD; i++)
        starts[i] = weights + (i64)output(i) * w.row_bytes;
      float4 sums[ROWS];
      multiply_quad<Format>(starts, w.inputs, rows, sums);
      UNROLL for (int i = 0; i < QUAD * ROWS; i++)
        y[i / QUAD * BLOCK_OUTPUTS + output(i % QUAD)] = sums[i / QUAD][i % QUAD];
    }
  } else {
    for (i64 o = 0; o < outputs; o++)
      multiply_floats<Format, ROWS>(weights + o * w.row_bytes, w.inputs, rows, y + o);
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
