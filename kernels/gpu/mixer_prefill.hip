// The hyper-connection mixer, for prefill; mixer.hip has the formula.
#include "prefill.h"

// Grid: rows by streams.
KERNEL(PLAIN_THREADS) mixer_norm_prefill(Mixer a) {
  const Residual& r = a.residual;
  i64 at = ((i64)block_x() * r.streams + block_y()) * r.width;
  write_normed(r.values + at, block_inverse_rms(r.values + at, r.width, a.eps),
               r.next_norm + block_y() * r.width, r.width, r.weighted + at);
}

// It has too few outputs to fill a GPU, so the inputs are split too. Grid: row blocks, output blocks, parts.
LEAN_KERNEL(PREFILL_THREADS, 3) mixer_down_prefill(Mixer a) {
  const Residual& r = a.residual;
  int rows = count_of(r.rows), first_row = block_x() * PREFILL_ROWS, wide = r.streams * r.width;
  project_prefill<PREFILL_ROWS>(a.down, block_y(), Groups{0, wide / GROUP}.part(block_z(), MIXER_PARTS),
                                rows - first_row, rows_of(r.weighted, wide, first_row, rows),
                                a.partials + (first_row * MIXER_PARTS + block_z()) * a.down.outputs,
                                MIXER_PARTS * a.down.outputs);
}

// Grid: output blocks by rows.
KERNEL(PLAIN_THREADS) mixer_activate_prefill(Mixer a) {
  const Residual& r = a.residual;
  int row = block_y(), column = block_x() * PLAIN_THREADS + thread_index();
  if (column >= a.down.outputs) return;
  float sum = 0;
  UNROLL for (int part = 0; part < MIXER_PARTS; part++)
    sum += a.partials[(row * MIXER_PARTS + part) * a.down.outputs + column];
  sum *= reciprocal(r.streams);
  if (column < a.rank) {
    a.low_rank[row * a.up.inputs + column] = to_half(silu(sum));
  } else {
    a.inject[row * r.streams + column - a.rank] = 2 * sigmoid(sum);
  }
}

// Grid: row blocks by output blocks.
LEAN_KERNEL(PREFILL_THREADS, 3) mixer_up_prefill(Mixer a) {
  const Residual& r = a.residual;
  using Gates = PrefillProduct<MIXER_PREFILL_ROWS>;
  int first_row = block_x() * MIXER_PREFILL_ROWS, rows = count_of(r.rows) - first_row,
      first_output = block_y() * PREFILL_OUTPUTS;
  bool inside = first_output + wave_output() < r.width;
  float x[Gates::COUNT] = {};
  for (int stream = 0; stream < r.streams; stream++) {
    Gates gates(a.up, 0, stream * r.width + first_output, all_groups(a.up), rows,
                rows_of(a.low_rank, a.up.inputs, first_row, first_row + rows));
    if (!inside) continue;
    const half* normed = r.weighted + ((i64)first_row * r.streams + stream) * r.width + first_output;
    UNROLL for (int i = 0; i < Gates::COUNT; i++) {
      x[i] = fma(sigmoid(gates[i]),
                 (float)normed[min(gates.row(i), rows - 1) * r.streams * r.width + gates.output(i)], x[i]);
    }
  }
  half* target = a.x + (i64)first_row * r.width + first_output;
  UNROLL for (int i = 0; i < Gates::COUNT; i++) {
    if (inside && Gates::row(i) < rows)
      target[Gates::row(i) * r.width + Gates::output(i)] = to_half(x[i] * reciprocal(r.streams));
  }
}
