// The hyper-connection mixer, for prefill; mixer.hip has the formula. A join has left n in `weighted`.
#include "prefill.h"

// It has too few outputs to fill a GPU, so the inputs are split too. Grid: output blocks, parts, row blocks:
// blocks that run together then share their rows in the cache.
PREFILL_KERNEL(PREFILL_THREADS) mixer_down_prefill(Mixer a) {
  const Residual& r = a.residual;
  int first = block_z() * BLOCK_ROWS, wide = r.streams * r.width;
  Projection(a.down, block_x(), Groups{0, wide / GROUP}.part(block_y(), MIXER_PARTS),
             count_of(r.rows) - first, rows_from<const half>(r.weighted, wide, first))
      .store(rows_from((half*)a.partials + block_y() * a.down.outputs, MIXER_PARTS * a.down.outputs, first),
             reciprocal(r.streams));
}

// Grid: output blocks by rows.
KERNEL(PLAIN_THREADS) mixer_activate_prefill(Mixer a) {
  const Residual& r = a.residual;
  int row = block_y(), column = block_x() * PLAIN_THREADS + thread_index();
  if (column >= a.rank && column < a.up.inputs) a.low_rank[row * a.up.inputs + column] = 0;
  if (column >= a.down.outputs) return;
  float sum = 0;
  UNROLL for (int part = 0; part < MIXER_PARTS; part++)
    sum += ((const half*)a.partials)[(row * MIXER_PARTS + part) * a.down.outputs + column];
  if (column < a.rank) {
    a.low_rank[row * a.up.inputs + column] = to_half(silu(sum));
  } else {
    a.inject[row * r.streams + column - a.rank] = 2 * sigmoid(sum);
  }
}

// Grid: output blocks by row blocks.
LEAN_KERNEL(PREFILL_THREADS, 2) mixer_up_prefill(Mixer a) {
  const Residual& r = a.residual;
  using Gates = PrefillProduct;
  int first = block_y() * BLOCK_ROWS, rows = count_of(r.rows) - first,
      first_output = block_x() * PREFILL_OUTPUTS;
  bool inside = first_output + uniform(wave_index()) * WAVE_OUTPUTS < r.width;
  Outputs<> x[Gates::STEPS][OUTPUT_SUMS][Gates::TILES] = {};
  auto each_step = [&](auto visit) LAMBDA {
    int first_row = from_here(sum_row(0));
    UNROLL for (int step = 0; step < Gates::STEPS; step++) {
      UNROLL for (int index = 0; index < OUTPUT_SUMS; index++)
        visit(first_row + step * TILE + sum_row_offset(sum_of(0, index)), step, index);
      if (LANE_OUTPUTS == 1) issue_loads();  // or all of RDNA's loads would be held at once, and spill
    }
  };
  auto column = [&]() LAMBDA {
    return first_output + wave_index() * WAVE_OUTPUTS + lane_output(lane_for_format());
  };
  _Pragma("nounroll") for (int stream = 0; stream < r.streams; stream++) {
    Gates gates(a.up, 0, stream * r.width + first_output, all_groups(a.up), rows,
                rows_from<const half>(a.low_rank, a.up.inputs, first));
    if (!inside) continue;
    auto normed = rows_from(r.weighted + stream * r.width, r.streams * r.width, first);
    int mine = column();
    each_step([&](int row, int step, int index) LAMBDA {
      const half* at = normed(min(row, rows - 1), mine);
      UNROLL for (int t = 0; t < Gates::TILES; t++) {
        auto n = *(const Outputs<half>*)(at + t * TILE);
        UNROLL for (int o = 0; o < LANE_OUTPUTS; o++)
          x[step][index][t][o] = fma(sigmoid(gates.of(t, step, index)[o]), (float)n[o], x[step][index][t][o]);
      }
    });
  }
  if (!inside) return;
  auto target = rows_from(a.x, r.width, first);
  int mine = column();
  each_step([&](int row, int step, int index) LAMBDA {
    if (row >= rows) return;
    UNROLL for (int t = 0; t < Gates::TILES; t++)
      *(Outputs<half>*)(target(row, mine) + t * TILE) = to_halves(x[step][index][t] * reciprocal(r.streams));
  });
}
