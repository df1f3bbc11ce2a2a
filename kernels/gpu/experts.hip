// residual[s] += inject[s] * sum over slots of share * down(silu(gate x) * (up x)), in slot order.
// A pair is a row and one of its slots. An expert is read once for all the rows that chose it.
#include "routing.h"
#include "swiglu.h"

// Decode: the slot in which each row chose one expert, a byte per row.
struct Takers {
  static constexpr int NONE = 0xff;
  u64 slots = 0;
  int first_row = DECODE_ROWS;

  INLINE Takers(const int (&choices)[DECODE_ROWS][MAX_SLOTS], int rows, int expert) {
    for (int row = rows - 1; row >= 0; row--) {
      u32 votes = ballot(choices[row][lane_index()] == expert);
      slots = slots << 8 | (votes ? __builtin_ctz(votes) : NONE);
      if (votes) first_row = row;
    }
  }

  INLINE int slot(int row) const { return slots >> 8 * row & NONE; }
};

// Grid: tiles by pairs. Every block repeats the routing, and the first pair of each expert does its work.
KERNEL(SWIGLU_THREADS) experts_up_decode(Experts a) {
  static SHARED int choices[DECODE_ROWS][MAX_SLOTS];
  if (wave_index() < a.rows) {
    int expert = choose_expert(a, wave_index());
    choices[wave_index()][lane_index()] = expert;
    if (block_x() == 0 && block_y() == 0) record_choice(a, wave_index(), expert);
  }
  sync_block();
  int slots = a.used + 1, pair_row = block_y() / slots, expert = choices[pair_row][block_y() % slots];
  int shared = expert == a.experts;
  Takers takers(choices, a.rows, expert);
  Matrix gate = a.gate[shared], up = a.up[shared];
  if (takers.first_row != pair_row || block_x() * TILE >= gate.outputs) return;
  swiglu_tile(gate, up, shared ? 0 : expert, block_x() * TILE, a.rows, rows_of(a.x, gate.inputs, 0, a.rows),
              [&](int row, int output, half value) LAMBDA {
                int slot = takers.slot(row);
                if (slot != Takers::NONE) a.hidden[(row * slots + slot) * a.hidden_stride + output] = value;
              });
}

// A block per tile. Its waves share out the pairs.
KERNEL(DECODE_THREADS) experts_down_decode(Experts a) {
  static SHARED int choices[DECODE_ROWS][MAX_SLOTS];
  static SHARED float shares[DECODE_ROWS][MAX_SLOTS];
  static SHARED float results[MAX_SLOTS][DECODE_SUMS];
  int slots = a.used + 1, first_output = block_x() * TILE;
  if (wave_index() < a.rows) {
    int at = wave_index() * slots + min(lane_index(), a.used);
    choices[wave_index()][lane_index()] = a.choices[at];
    shares[wave_index()][lane_index()] = a.shares[at];
  }
  sync_block();
  for (int pair = wave_index(); pair < a.rows * slots; pair += MAX_SLICES) {
    int expert = choices[pair / slots][pair % slots], shared = expert == a.experts;
    Takers takers(choices, a.rows, expert);
    if (takers.first_row != pair / slots) continue;
    Matrix down = a.down[shared];
    auto hidden = [&](int row, int column) LAMBDA {
      bool takes = row < a.rows && takers.slot(row) != Takers::NONE;
      return eight_halves(a.hidden + (takes ? row * slots + takers.slot(row) : pair) * a.hidden_stride +
                          column);
    };
    DecodeProduct product(down, shared ? 0 : expert, first_output, all_groups(down), hidden);
    UNROLL for (int i = 0; i < product.COUNT; i++) {
      int row = product.row(i), slot = takers.slot(row);
      if (row < a.rows && slot != Takers::NONE) results[slot][row * TILE + product.output(i)] = product[i];
    }
  }
  sync_block();
  int row = thread_index() / TILE;
  if (row >= a.rows) return;
  float sum = 0;
  for (int slot = 0; slot < slots; slot++) sum = fma(shares[row][slot], results[slot][thread_index()], sum);
  add_to_streams(a.residual, a.inject, a.streams, a.down[0].outputs, row,
                 first_output + thread_index() % TILE, sum);
}

// A wave per row.
KERNEL(WAVE) experts_route_prefill(Experts a) {
  record_choice(a, block_x(), choose_expert(a, block_x()));
}

// A wave per expert lists its pairs.
KERNEL(WAVE) experts_group_prefill(Experts a) {
  int expert = block_x(), slots = a.used + 1, count = 0;
  for (int first = 0; first < a.rows; first += WAVE) {
    int row = first + lane_index(), pair = -1;
    if (row < a.rows) {
      _Pragma("unroll 4") for (int at = row * slots; at < (row + 1) * slots; at++) {
        if (a.choices[at] == expert) pair = at;
      }
    }
    u32 votes = ballot(pair >= 0);
    if (pair >= 0) a.members[expert * a.rows + count + votes_before(votes)] = pair;
    count += __builtin_popcount(votes);
  }
  if (lane_index() == 0) a.counts[expert] = count;
}

// Prefill grid: EXPERT_ROW_BLOCKS that stride over an expert's pairs, by output blocks, by experts. The
// shared expert has the most pairs, so it goes first. Calls work(shared, expert, pairs, count).
template <class Work>
INLINE void each_member_block(const Experts& a, Work work) {
  int list = a.experts - block_z(), shared = block_z() == 0, count = a.counts[list];
  for (int first = block_x() * EXPERT_PREFILL_ROWS; first < count;
       first += EXPERT_ROW_BLOCKS * EXPERT_PREFILL_ROWS) {
    work(shared, shared ? 0 : list, a.members + list * a.rows + first, count - first);
  }
}

KERNEL(PREFILL_THREADS) experts_up_prefill(Experts a) {
  each_member_block(a, [&](int shared, int expert, const int* pairs, int count) LAMBDA {
    Matrix gate = a.gate[shared], up = a.up[shared];
    auto x = [&](int i, int column) LAMBDA {
      return eight_halves(a.x + (i64)((u32)pairs[min(i, count - 1)] / (a.used + 1)) * gate.inputs + column);
    };
    swiglu_block(gate, up, expert, block_y(), count, x, [&](int i, int output, half value) LAMBDA {
      a.hidden[(i64)pairs[i] * a.hidden_stride + output] = value;
    });
  });
}

KERNEL(PREFILL_THREADS) experts_down_prefill(Experts a) {
  int first_output = block_y() * PREFILL_OUTPUTS + wave_index() * WAVE_OUTPUTS;
  if (first_output >= a.down[0].outputs) return;
  each_member_block(a, [&](int shared, int expert, const int* pairs, int count) LAMBDA {
    Matrix down = a.down[shared];
    auto hidden = [&](int i, int column) LAMBDA {
      return eight_halves(a.hidden + (i64)pairs[min(i, count - 1)] * a.hidden_stride + column);
    };
    PrefillProduct<EXPERT_PREFILL_ROWS> product(down, expert, first_output, all_groups(down), hidden);
    UNROLL for (int i = 0; i < product.COUNT; i++) {
      if (product.row(i) < count) {
        a.results[(i64)pairs[product.row(i)] * down.outputs + first_output + product.output(i)] = product[i];
      }
    }
  });
}

// Grid: output blocks by rows.
KERNEL(PLAIN_THREADS) experts_sum_prefill(Experts a) {
  int width = a.down[0].outputs, row = block_y(), output = block_x() * PLAIN_THREADS + thread_index();
  if (output >= width) return;
  float sum = 0;
  _Pragma("unroll 4") for (int pair = row * (a.used + 1); pair < (row + 1) * (a.used + 1); pair++) {
    sum = fma(a.shares[pair], a.results[(i64)pair * width + output], sum);
  }
  add_to_streams(a.residual, a.inject, a.streams, width, row, output, sum);
}
