// Experts, for decode: residual[s] += inject[s] * sum over slots of share * down(silu(gate x) * (up x)), in
// slot order. A pair is a row and one of its slots. An expert is read once, by the first pair that chose it.
#include "decode.h"
#include "handover.h"
#include "routing.h"

// The slot in which each row chose one expert: a byte per row that holds slot + 1, or 0 for none.
struct alignas(BUILT_ROWS) SlotMap {
  static constexpr int WORD_ROWS = sizeof(u64), LAST = BUILT_ROWS / WORD_ROWS - 1;
  static_assert(LAST <= 1);
  u64 words[LAST + 1];

  INLINE bool empty() const { return !(words[0] | words[LAST]); }
  INLINE bool has(int row) const { return slot(row) >= 0; }
  INLINE int slot(int row) const {
    return (int)((row < WORD_ROWS ? +words[0] : +words[LAST]) >> row % WORD_ROWS * 8 & 0xff) - 1;
  }
  INLINE int first_row() const {
    return words[0] ? __builtin_ctzll(words[0]) / 8 : WORD_ROWS + __builtin_ctzll(words[LAST]) / 8;
  }
};

INLINE SlotMap& slot_map(const Experts& a, int pair) { return ((SlotMap*)a.slot_maps)[pair]; }

// A cell holds the parts of one logit.
INLINE Words<4>* logit_cells(const Experts& a, int row) {
  static_assert(ROUTER_PARTS == 4);
  return (Words<4>*)a.logits + row * (a.experts + 1);
}

// By one wave, as its logits arrive.
INLINE int route_row(const Experts& a, int row) {
  Words<4>* own = logit_cells(a, row);
  float gate = 0;
  auto logits = [&]<int COUNT>(int first, float (&values)[COUNT]) LAMBDA {
    float4 cells[COUNT + 1];
    await_sums(cells, [&](int i) LAMBDA {
      return own + (i < COUNT ? min(first + i * WAVE, last_logit(a)) : last_logit(a));
    });
    UNROLL for (int i = 0; i < COUNT; i++)
      values[i] = total_of(cells[i]);
    gate = total_of(cells[COUNT]);
  };
  int expert = route(a, row, logits, [&]() LAMBDA { return gate; });
  _Pragma("nounroll") for (int i = lane_index(); i <= last_logit(a); i += WAVE) own[i] = 0;
  return expert;
}

// By one block, with a wave per row. A pair that is not its expert's first gets an empty map.
INLINE void route_rows(const Experts& a) {
  static SHARED SlotMap by_expert[MAX_EXPERTS + 1];
  int row = uniform(wave_index()), slot = lane_index(), expert = 0;
  bool has_row = row < a.rows.fixed, has_pair = has_row && slot <= a.used;
  for (int i = thread_index(); i <= a.experts; i += DECODE_THREADS) by_expert[i] = {};
  sync_shared();
  await_earlier_kernels();
  if (has_row) expert = route_row(a, row);
  if (has_pair) ((u8*)&by_expert[expert])[row] = slot + 1;
  sync_shared();
  SlotMap map = by_expert[expert];
  if (has_pair) slot_map(a, row * (a.used + 1) + slot) = map.first_row() == row ? map : SlotMap{};
}

// A block for each part of the inputs of each tile, and a last one that routes. Only that one waits for
// others, so they can all start.
DECODE_KERNEL(DECODE_THREADS, 2) experts_router_decode(Experts a) {
  prefetch_arguments(a);
  int inputs = a.router.part[0].inputs, tile = (u32)block_x() / ROUTER_PARTS,
      part = (u32)block_x() % ROUTER_PARTS;
  if (tile == a.router_tiles) return route_rows(a);
  project_decode<MAX_SLICES>(a.router, tile, Groups{0, inputs / GROUP}.part(part, ROUTER_PARTS), a.rows.fixed,
                             rows_of(a.router_x, inputs, 0, a.rows.fixed),
                             [&](int row, int expert, float value)
                                 LAMBDA { post_sum((u32*)(logit_cells(a, row) + expert) + part, value); });
}

// Grid: tiles by pairs.
DECODE_KERNEL(SWIGLU_THREADS, 4) experts_up_decode(Experts a) {
  prefetch_arguments(a);
  int shared = block_y() % (a.used + 1) == a.used;
  // Memory is idle during routing, and the shared expert is sure to be chosen.
  if (block_y() == a.used && wave_index() < 2 && block_x() * TILE < a.up[1].outputs)
    prefetch_tile(wave_index() ? a.up[1] : a.gate[1], block_x() * TILE);
  await_earlier_kernels();
  SlotMap map = slot_map(a, block_y());
  int expert = uniform(a.choices[block_y()]);
  Matrix gate = matrix_of(a, GATE, shared, expert), up = matrix_of(a, UP, shared, expert);
  if (uniform(map.empty()) | (block_x() * TILE >= gate.outputs)) return;
  swiglu_tiles(gate, up, a.gelu, shared ? 0 : expert, block_x() * TILE, a.rows.fixed,
               rows_of(a.x, gate.inputs, 0, a.rows.fixed), [&](int row, int output, half value) LAMBDA {
                 if (map.has(row))
                   a.hidden[(row * (a.used + 1) + map.slot(row)) * a.hidden_stride + output] = value;
               });
}

// A block per tile. Its waves share out the pairs.
DECODE_KERNEL(DECODE_THREADS, 2) experts_down_decode(Experts a) {
  prefetch_arguments(a);
  static SHARED float results[MAX_SLOTS][DECODE_SUMS], shares[BUILT_ROWS * MAX_SLOTS];
  int slots = a.used + 1, first_output = block_x() * TILE;
#ifdef XDOWN
  if (int pair = uniform(wave_index()); pair < a.rows.fixed * slots && !a.shifts) {
    int expert = *(volatile int*)(a.choices + pair), shared = expert == a.experts;
    Matrix down = matrix_of(a, DOWN, shared, expert);
    if (lane_index() == 0 && down.row_bytes)
      prefetch_cells(tile_start(down, shared ? 0 : expert, first_output), min(down.row_bytes, XDOWN));
  }
#endif
  await_earlier_kernels();
  StreamUpdate update(a.into);
  float share = a.shares[min(thread_index(), a.rows.fixed * slots - 1)];
  for (int pair = uniform(wave_index()); pair < a.rows.fixed * slots; pair += MAX_SLICES) {
    SlotMap map = slot_map(a, pair);
    int expert = uniform(a.choices[pair]), shared = expert == a.experts;
    Matrix down = matrix_of(a, DOWN, shared, expert);
    auto hidden = [&](int row, int column) LAMBDA {
      return eight_halves(a.hidden + (map.has(row) ? row * slots + map.slot(row) : pair) * a.hidden_stride +
                          column);
    };
    DecodeProduct product(down, shared ? 0 : expert, first_output,
                          {0, uniform(!map.empty()) ? down.inputs / GROUP : 0}, hidden);
    UNROLL for (int i = 0; i < product.COUNT; i++) {
      if (map.has(sum_row(i)))
        results[map.slot(sum_row(i))][sum_row(i) * TILE + sum_output(i)] = product.sums[0][i];
    }
  }
  if (thread_index() < a.rows.fixed * slots) shares[thread_index()] = share * a.scale;
  sync_shared();
  if (!update.needed(a.into)) return;
  int row = min(update.row, a.rows.fixed - 1);
  float sum = 0;
  _Pragma("unroll 4") for (int slot = 0; slot < slots; slot++) {
    sum = fma(shares[row * slots + slot], results[slot][row * TILE + thread_index() % TILE], sum);
  }
  update.add(a.into, sum);
}
