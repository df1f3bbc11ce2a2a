#include "matmul.h"

#include "quads.h"

Input* inputs_over(Pool& pool, const half* x, int stride, int width, int rows) {
  Input* inputs = pool.scratch<Input>(rows);
  InputGroup* groups = pool.scratch<InputGroup>((i64)rows * (width / GROUP));
  for (i64 row = 0; row < rows; row++)
    inputs[row] = {(half*)x + row * stride, groups + row * (width / GROUP)};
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
    int32x32 codes = bits<int32x32>(scaled + ROUNDER) - bits<int>(ROUNDER);
    InputGroup& target = row.groups[group];
    store(target.codes, __builtin_convertvector(codes, int8x32));
    target.scale = (float)largest / 127;
    target.sums[0] = __builtin_reduce_add(codes.lo) * target.scale;
    target.sums[1] = __builtin_reduce_add(codes.hi) * target.scale;
  }
}

const Input* quantized(Pool& pool, const half* x, int stride, int width, int rows) {
  Input* inputs = inputs_over(pool, x, stride, width, rows);
  each_row(pool, rows, [&](int row) { quantize(inputs[row], width); });
  return inputs;
}

namespace {

#define NOT_INLINE __attribute__((noinline))

// Far enough ahead to cover memory latency; hardware prefetchers stop at page edges.
constexpr int PREFETCH_BYTES = 1024, LINE_BYTES = 64;

// Calls use(group, weights) for the groups from `begin` to `end` of a quad's rows.
template <class Format, class Use>
INLINE void each_group(const QuadRows& rows, i64 begin, i64 end, Use use) {
  constexpr int STEP = Format::TUNED ? BLOCK_GROUPS<Format> : 1,
                STEP_BYTES = Format::BYTES * STEP / BLOCK_GROUPS<Format>;
  for (i64 first = begin; first < end; first += STEP) {
    QuadBlock<Format> block(rows, first);
    u32 inside = STEP > 1 ? 0 : first & (BLOCK_GROUPS<Format> - 1);
    UNROLL for (auto row : block.rows) {
      UNROLL for (int byte = 0; byte < STEP_BYTES; byte += LINE_BYTES)
        __builtin_prefetch(row.start + inside / STEP * STEP_BYTES + PREFETCH_BYTES + byte);
    }
    UNROLL for (int g = 0; g < STEP; g++)
      use(first + g, unpack<Format>(block, inside + g));
  }
}

// A quad takes one weight row from each quarter of the outputs, so that memory is read as four long runs.
// `sum(rows)` gives the sums of each of `row_count` inputs.
template <class Sum>
INLINE void each_quad(const u8* weights, const Matrix& w, int outputs, int row_count, float* y, Sum sum) {
  int quarter = divide_up(outputs, QUAD);
  for (int byte = 0; byte < PREFETCH_BYTES; byte += LINE_BYTES) {
    UNROLL for (int i = 0; i < QUAD; i++)
      __builtin_prefetch(weights + (i64)i * quarter * w.row_bytes + byte);
  }
  for (int first = 0; first < quarter; first++) {
    auto output = [&](int i) { return min(first + i * quarter, outputs - 1); };
    QuadRows starts;
    UNROLL for (int i = 0; i < QUAD; i++)
      starts[i] = weights + (i64)output(i) * w.row_bytes;
    auto sums = sum(starts);
    for (int row = 0; row < row_count; row++) {
      float4 four = sums[row].even + sums[row].odd;
      UNROLL for (int i = 0; i < QUAD; i++)
        y[row * BLOCK_OUTPUTS + output(i)] = four[i];
    }
  }
}

// Some rows' inputs, and their sums so far.
template <int ROWS>
struct Sums {
  const InputGroup* x[ROWS];
  float8 at[ROWS] = {};

  INLINE explicit Sums(const Input* rows) {
    UNROLL for (int r = 0; r < ROWS; r++)
      x[r] = rows[r].groups;
  }
  INLINE float8 operator[](int row) const { return at[row]; }
};

template <class Format, int ROWS>
INLINE void multiply_floats(const u8* weights, int inputs, const Input* rows, float* y) {
  float8 sums[ROWS][2] = {};
  for (i64 column = 0; column < (u32)inputs; column += GROUP) {
    FileBlock<Format> block(weights, column / GROUP);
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

// Unpacks the weights straight into the products, for as many rows as have registers for their sums.
constexpr int STRIP_ROWS = 8;

template <class Format, int ROWS>
NOT_INLINE void multiply_strip(const u8* weights, const Matrix& w, int outputs, const Input* rows, float* y) {
  if constexpr (Format::QUANTIZED) {
    each_quad(weights, w, outputs, ROWS, y, [&](const QuadRows& starts) LAMBDA {
      Sums<ROWS> sums(rows);
      each_group<Format>(starts, 0, (u32)w.inputs / GROUP,
                         [&](i64 group, const auto& quad) LAMBDA { quad.add(group, sums.x, sums.at); });
      return sums;
    });
  } else {
    for (i64 o = 0; o < outputs; o++)
      multiply_floats<Format, ROWS>(weights + o * w.row_bytes, w.inputs, rows, y + o);
  }
}

// Calls use<ROWS>(first) for runs of up to ROWS rows.
template <int ROWS, class Use>
INLINE void in_runs(int first, int end, Use use) {
  for (; first + ROWS <= end; first += ROWS) use.template operator()<ROWS>(first);
  if constexpr (ROWS > 1) in_runs<ROWS - 1>(first, end, use);
}

// Few enough to stay in the first cache, and in registers.
constexpr int UNPACKED_GROUPS = 32, UNPACKED_ROWS = 4;

template <class Quad>
NOT_INLINE void add_unpacked(const Quad* quads, i64 begin, i64 end, const Input* rows, int row_count,
                             float8* totals) {
  in_runs<UNPACKED_ROWS>(0, row_count, [&]<int ROWS>(int first) LAMBDA {
    Sums<ROWS> sums(rows + first);
    __builtin_memcpy(sums.at, totals + first, sizeof sums.at);
    for (i64 group = begin; group < end; group++) quads[group - begin].add(group, sums.x, sums.at);
    __builtin_memcpy(totals + first, sums.at, sizeof sums.at);
  });
}

// Unpacks the weights once for all rows. The sums are those of `multiply_strip`, bit for bit.
template <class Format>
NOT_INLINE void multiply_unpacked(const u8* weights, const Matrix& w, int outputs, const Input* rows,
                                  int row_count, float* y) {
  QuadOf<Format> quads[UNPACKED_GROUPS];
  float8 totals[BLOCK_ROWS];
  each_quad(weights, w, outputs, row_count, y, [&](const QuadRows& starts) LAMBDA {
    __builtin_memset(totals, 0, row_count * sizeof(float8));
    for (i64 begin = 0, groups = (u32)w.inputs / GROUP; begin < groups; begin += UNPACKED_GROUPS) {
      i64 end = min(begin + UNPACKED_GROUPS, groups);
      each_group<Format>(starts, begin, end,
                         [&](i64 group, const auto& quad) LAMBDA { quads[group - begin] = quad; });
      add_unpacked(quads, begin, end, rows, row_count, totals);
    }
    return totals;
  });
}

}  // namespace

void multiply(const Matrix& w, int expert, int first_output, int outputs, const Input* rows, int row_count,
              Block& y) {
  const u8* weights = w.data + expert * w.expert_bytes + (i64)first_output * w.row_bytes;
  with_format(w.format, [&]<class Format>(Format) {
    // Unpacking ahead pays from the second row on, except for weights that are whole bytes already.
    constexpr int DIRECT_ROWS = Format::BYTES >= Format::WEIGHTS ? STRIP_ROWS : Format::TUNED;
    if constexpr (Format::QUANTIZED) {
      if (row_count > DIRECT_ROWS)
        return multiply_unpacked<Format>(weights, w, outputs, rows, row_count, y[0]);
    }
    if constexpr (DIRECT_ROWS) {
      in_runs<DIRECT_ROWS>(0, row_count, [&]<int ROWS>(int first) LAMBDA {
        multiply_strip<Format, ROWS>(weights, w, outputs, rows + first, y[first]);
      });
    }
  });
}
