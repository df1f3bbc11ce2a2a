// Weights times activations, for every format and op. Weights are read in place, in file order.
//
// Activations are quantised to int8, a scale per group of each row. Every output keeps its own float lanes
// and takes its groups in order, so a row's result has the same bits however rows and outputs are tiled.
#pragma once

#include "pool.h"
#include "simd.h"

// All that a product reads of one group lies together, so that a row takes one register in the inner loop.
struct alignas(8) InputGroup {
  signed char codes[GROUP];
  float sums[2];  // of the rounded values in each half
  float scale;
};

// One row of activations, in the forms that the float and the quantised formats read.
struct Input {
  half* halves;
  InputGroup* groups;
};

// Room to quantise `rows` rows of `width`, which stay where they are.
Input* inputs_over(Pool& pool, const half* x, int stride, int width, int rows);
void quantize(const Input& row, int width);
const Input* quantized(Pool& pool, const half* x, int stride, int width, int rows);

// A task's share of a product: at most BLOCK_ROWS rows by BLOCK_OUTPUTS outputs.
constexpr int BLOCK_OUTPUTS = 128, BLOCK_ROWS = 64;
using Block = float[BLOCK_ROWS][BLOCK_OUTPUTS];

void multiply(const Matrix& w, int expert, int first_output, int outputs, const Input* rows, int row_count,
              Block& y);

// Outputs `first` up to `first + count` of one matrix.
struct Outputs {
  int first, count;
};

// Cuts outputs into equal tasks, as long as will fit a block, and as many for each of `threads`.
struct Tasks {
  int outputs = 0, size = 1, count = 0;

  Tasks() = default;
  Tasks(int outputs, int threads) : outputs(outputs) {
    constexpr int STEP = 16;
    size = divide_up(outputs, divide_up(outputs, threads * BLOCK_OUTPUTS) * threads * STEP) * STEP;
    count = divide_up(outputs, size);
  }

  Outputs operator[](int task) const { return {task * size, min(size, outputs - task * size)}; }
};

// Calls emit(row, values) with each row's `outputs.count` values.
template <class Emit>
INLINE void multiply_rows(const Matrix& w, int expert, Outputs outputs, const Input* rows, int row_count,
                          Emit emit) {
  Block y;
  for (int first = 0; first < row_count; first += BLOCK_ROWS) {
    int count = min(BLOCK_ROWS, row_count - first);
    multiply(w, expert, outputs.first, outputs.count, rows + first, count, y);
    for (int row = 0; row < count; row++) emit(first + row, y[row]);
  }
}

// target(row)[output] = silu(gate x) * (up x) / GATED_HEADROOM.
template <class Target>
INLINE void swiglu_rows(const Matrix& gate, const Matrix& up, bool gelu, int expert, Outputs outputs,
                        const Input* rows, int row_count, Target target) {
  Block gates;
  for (int first = 0; first < row_count; first += BLOCK_ROWS) {
    int count = min(BLOCK_ROWS, row_count - first);
    multiply(gate, expert, outputs.first, outputs.count, rows + first, count, gates);
    multiply_rows(up, expert, outputs, rows + first, count, [&](int row, const float* raised) {
      half* y = target(first + row) + outputs.first;
      for (int i = 0; i < outputs.count; i++)
        y[i] = to_half(gate_activation(gates[row][i], gelu, Sigmoid{}) * (1.0f / GATED_HEADROOM) * raised[i]);
    });
  }
}

// Calls emit(row, first column, values, count) across all segments, in parallel.
template <class Emit>
void project(Pool& pool, const Segments& weights, const Input* rows, int row_count, Emit emit) {
  Tasks tasks[MAX_SEGMENTS];
  int total = 0;
  for (int i = 0; i < weights.count; i++) {
    tasks[i] = Tasks(weights.part[i].outputs, pool.threads());
    total += tasks[i].count;
  }
  pool.each(total, [&](int task) {
    int part = 0, column = 0;
    for (; task >= tasks[part].count; part++) {
      task -= tasks[part].count;
      column += tasks[part].outputs;
    }
    Outputs outputs = tasks[part][task];
    multiply_rows(weights.part[part], 0, outputs, rows, row_count,
                  [&](int row, float* values) { emit(row, column + outputs.first, values, outputs.count); });
  });
}

// Adds `count` outputs of one row into every stream.
INLINE void add_to_streams(const Residual& r, int row, int first, const float* values, int count) {
  for (int at = row * r.streams; at < (row + 1) * r.streams; at++) {
    float* target = r.values + (i64)at * r.width + first;
    float weight = r.inject ? r.inject[at] : r.gain;
    for (int i = 0; i < count; i++) target[i] = multiply_add(weight, values[i], r.replaces ? 0 : target[i]);
  }
}

// Calls body(row) for every row. A few rows are not worth waking the pool for.
template <class Body>
void each_row(Pool& pool, int rows, Body body) {
  constexpr int TASK_ROWS = 8;
  pool.each(divide_up(rows, TASK_ROWS), [&](int task) {
    for (int row = task * TASK_ROWS; row < min(rows, (task + 1) * TASK_ROWS); row++) body(row);
  });
}
