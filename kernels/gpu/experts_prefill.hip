// Experts, for prefill; experts.hip has the formula. The pairs are listed by expert, and each list is one
// matrix product. A join then sums each row's results into the residual.
#include "prefill.h"
#include "routing.h"

// One block cuts the lists into blocks of rows. Their order varies, and no result depends on it.
KERNEL(PLAIN_THREADS) experts_cut_prefill(Experts a) {
  static SHARED u32 total;
  if (thread_index() == 0) total = 0;
  sync_shared();
  for (int expert = thread_index(); expert < a.experts + has_shared(a); expert += PLAIN_THREADS) {
    int count = divide_up(a.counts[expert], BLOCK_ROWS),
        *block = a.blocks + 1 + 2 * count_in_shared(&total, count);
    _Pragma("nounroll") for (int i = 0; i < count; i++) block[2 * i] = expert,
                                                                  block[2 * i + 1] = i * BLOCK_ROWS;
  }
  sync_shared();
  if (thread_index() == 0) a.blocks[0] = total;
}

// Grid: output blocks, by at least as many blocks of rows as there are. `offsets_of(pair)` gives the offsets
// in bytes of a row's input and of its result.
struct MemberBlock {
  int shared = 0, expert = 0, count = 0;

  static INLINE u32& offset(bool of_result, int row) {
    static SHARED u32 offsets[2][BLOCK_ROWS];
    return offsets[of_result][row];
  }
  static INLINE auto inputs(const half* x) {
    return rows_at(x, [](int row) LAMBDA { return offset(false, row); });
  }
  static INLINE auto results(half* y) {
    return rows_at(y, [](int row) LAMBDA { return offset(true, row); });
  }

  template <class Offsets>
  INLINE MemberBlock(const Experts& a, Offsets offsets_of) {
    if (block_y() >= a.blocks[0]) return;
    int list = uniform(a.blocks[1 + 2 * block_y()]), first = uniform(a.blocks[2 + 2 * block_y()]);
    shared = list == a.experts, expert = shared ? 0 : list, count = uniform(a.counts[list]) - first;
    static_assert(BLOCK_ROWS <= PREFILL_THREADS);
    if (thread_index() < min(count, BLOCK_ROWS)) {
      Words<2> both =
          offsets_of(a.members[list * count_of(a.rows) + first + thread_index()]) * (u32)sizeof(half);
      offset(false, thread_index()) = both.x, offset(true, thread_index()) = both.y;
    }
    sync_shared();
  }
};

PREFILL_KERNEL(PREFILL_THREADS) experts_up_prefill(Experts a) {
  MemberBlock block(a, [&](u32 pair) LAMBDA {
    return Words<2>{pair / (a.used + 1) * a.gate[0].inputs, pair * a.hidden_stride};
  });
  int first_output = block_x() * PREFILL_OUTPUTS;
  if (!block.count || first_output >= a.gate[block.shared].outputs) return;
  swiglu_block([&](int up) LAMBDA { return matrix_of(a, up ? UP : GATE, block.shared, block.expert); },
               a.gelu, block.expert, first_output, block.count, block.inputs(a.x), block.results(a.hidden));
}

PREFILL_KERNEL(PREFILL_THREADS) experts_down_prefill(Experts a) {
  int width = a.down[0].outputs;
  MemberBlock block(a, [&](u32 pair) LAMBDA { return Words<2>{pair * a.hidden_stride, pair * width}; });
  if (!block.count) return;
  Matrix down = matrix_of(a, DOWN, block.shared, block.expert);
  PrefillProduct product(down, block.expert, block_x() * PREFILL_OUTPUTS, all_groups(down), block.count,
                         block.inputs(a.hidden));
  if (product.wave_output >= width) return;
  int column = product.output(0);
  product.each_row([&](int row, int step, int index) LAMBDA {
    half* at = block.results(a.results)(row, column);
    UNROLL for (int t = 0; t < product.TILES; t++)
      *(Outputs<half>*)(at + t * TILE) =
          to_halves(product.of(t, step, index) * (a.scale * (1.0f / HEADROOM)));
  });
}
