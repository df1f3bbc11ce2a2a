// silu(gate x) * (up x) for one block's outputs, in both shapes. `emit(row, output, value)`.
#pragma once

#include "tiles.h"

// Half of the block's waves take the gate and half the up matrix.
constexpr int SWIGLU_THREADS = EXPERT_SLICES * WAVE;

template <class Input, class Emit>
INLINE void swiglu_tile(const Matrix& gate, const Matrix& up, int expert, int first_output, int rows,
                        Input input, Emit emit) {
  constexpr int SLICES = EXPERT_SLICES / 2;
  static SHARED SliceSums sums;
  Matrix w = gate;
  if (wave_index() >= SLICES) w = up;
  sums.put(wave_index(),
           DecodeProduct(w, expert, first_output, all_groups(w).part(wave_index() % SLICES, SLICES), input));
  sync_block();
  int row = thread_index() / TILE, output = first_output + thread_index() % TILE;
  if (row < rows && output < w.outputs)
    emit(row, output, to_half(silu(sums.total(0, SLICES)) * sums.total(SLICES, SLICES)));
}

template <class Input, class Emit>
INLINE void swiglu_block(const Matrix& gate, const Matrix& up, int expert, int block, int rows, Input input,
                         Emit emit) {
  int first_output = block * PREFILL_OUTPUTS + wave_index() * WAVE_OUTPUTS;
  if (first_output >= gate.outputs) return;
  PrefillProduct<EXPERT_PREFILL_ROWS> gated(gate, expert, first_output, all_groups(gate), input);
  PrefillProduct<EXPERT_PREFILL_ROWS> raised(up, expert, first_output, all_groups(up), input);
  UNROLL for (int i = 0; i < gated.COUNT; i++) {
    int row = gated.row(i), output = first_output + gated.output(i);
    if (row < rows && output < gate.outputs) emit(row, output, to_half(silu(gated[i]) * raised[i]));
  }
}
