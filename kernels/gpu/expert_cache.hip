// The card's cache of one layer's experts. After the router, `cache_assign` decides where each chosen expert
// will be read, and `cache_fetch` copies those that get a new place. No result depends on where an expert
// lies.
//
// Decode evicts the least recently used. Prefill chooses most experts, so it takes only slots that decode has
// never used. An expert that gets no slot is read in host memory, or from the landing if it would be read
// twice. One that the host has sent there already needs no slot.
#include "routing.h"

constexpr int NO_SLOT = -1, LANDING = -2;

// Zeros are an empty cache, so slots and experts are stored plus one. The last `lent` slots are in other use.
// `uses` counts the rows that chose each expert. ops/expert_cache.py reads and writes this too.
struct CacheTable {
  int *passes, *lent, *slot_of, *uses, *owners, *stamps;

  INLINE CacheTable(const ExpertCache& a)
      : passes(a.table),
        lent(passes + 1),
        slot_of(lent + 1),
        uses(slot_of + a.experts),
        owners(uses + a.experts),
        stamps(owners + a.slots) {}
};

INLINE u8* place_of(const ExpertCache& a, const ExpertPart& part, int expert, int slot) {
  return slot == LANDING ? part.landing + expert * part.expert_bytes : part.slots + slot * a.slot_bytes;
}

INLINE void read_at(const ExpertCache& a, int expert, int slot) {
  UNROLL for (int p = 0; p < EXPERT_MATRICES; p++) {
    const ExpertPart& part = a.part[p];
    i64 shift = place_of(a, part, expert, slot) - (part.host + expert * part.expert_bytes);
    a.shifts[expert * EXPERT_MATRICES + p] = slot == NO_SLOT ? 0 : shift;
  }
}

template <class Visit>
INLINE void each_below(int count, Visit visit) {
  _Pragma("nounroll") for (int i = thread_index(); i < count; i += PLAIN_THREADS) visit(i);
}

// How many of `keys`, which all differ, are below `key`.
INLINE int rank_among(const u64* keys, int count, u64 key) {
  int rank = 0;
  _Pragma("unroll 8") for (int i = 0; i < count; i++) rank += keys[i] < key;
  return rank;
}

// One block. It changes no slot's owner, so a pass that is interrupted before the fetch leaves a sound table.
KERNEL(PLAIN_THREADS) cache_assign(ExpertCache a) {
  prefetch_arguments(a);
  enum { CHOSEN, LACKING, EVICTABLE, MOVES, COUNTERS };
  static SHARED u32 demand[MAX_EXPERTS], counters[COUNTERS];
  static SHARED u64 lacking[MAX_EXPERTS], evictable[MAX_EXPERTS];  // a priority above the expert or slot
  static SHARED int victims[MAX_EXPERTS];
  await_earlier_kernels();
  CacheTable table(a);
  bool prefill = a.counts;
  int now = *table.passes + 1, slots = a.slots - *table.lent;
  each_below(a.experts, [&](int expert) LAMBDA {
    demand[expert] = prefill ? a.counts[expert] : 0;
    victims[expert] = NO_SLOT;
  });
  if (thread_index() < COUNTERS) counters[thread_index()] = 0;
  sync_shared();
  each_below(prefill ? 0 : a.pairs, [&](int pair) LAMBDA {
    if (a.choices[pair] < a.experts) count_in_shared(&demand[a.choices[pair]]);
  });
  sync_shared();

  each_below(a.experts, [&](int expert) LAMBDA {
    if (!demand[expert]) return;
    count_in_shared(&counters[CHOSEN]);
    int slot = table.slot_of[expert] - 1;
    table.uses[expert] = min(table.uses[expert] + demand[expert], 1u << 30);
    if (slot == NO_SLOT && prefill && a.landed[expert]) {
      read_at(a, expert, LANDING);
    } else if (slot == NO_SLOT) {
      lacking[count_in_shared(&counters[LACKING])] = (u64)~demand[expert] << 32 | expert;
    } else {
      read_at(a, expert, slot);
      if (!prefill) table.stamps[slot] = now;
    }
  });
  each_below(slots, [&](int slot) LAMBDA {
    int owner = table.owners[slot] - 1;
    if (owner >= 0 && demand[owner]) return;
    u32 stamp = table.stamps[slot];
    // Empty slots go first. Prefill puts its busiest experts in the first slots, so decode takes those last.
    u32 order = owner < 0 ? 0 : stamp ? owner : prefill ? 1 : MAX_EXPERTS - slot;
    u64 key = (u64)stamp << 32 | order << 16 | slot;
    if (!prefill || !stamp) evictable[count_in_shared(&counters[EVICTABLE])] = key;
  });
  sync_shared();

  int misses = counters[LACKING], candidates = misses ? counters[EVICTABLE] : 0;
  each_below(candidates, [&](int i) LAMBDA {
    victims[rank_among(evictable, candidates, evictable[i])] = evictable[i] & 0xffff;
  });
  sync_shared();
  each_below(misses, [&](int i) LAMBDA {
    int expert = (u32)lacking[i], slot = victims[rank_among(lacking, misses, lacking[i])];
    if (slot == NO_SLOT && demand[expert] > a.rows_in_place) slot = LANDING;
    read_at(a, expert, slot);
    if (slot == NO_SLOT) return;
    if (!prefill) table.stamps[slot] = now;
    int* move = a.moves + 1 + 2 * count_in_shared(&counters[MOVES]);
    move[0] = expert, move[1] = slot;
  });
  sync_shared();
  if (thread_index()) return;
  a.moves[0] = counters[MOVES];
  if (prefill) return;
  *table.passes = now;
  a.tally[0] += counters[CHOSEN], a.tally[1] += misses;
}

// Grid: shares of one expert's part, by parts.
KERNEL(PLAIN_THREADS) cache_fetch(ExpertCache a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  int count = a.moves[0];
  const int* moves = a.moves + 1;
  if (block_x() == 0 && block_y() == 0) {
    CacheTable table(a);
    each_below(count, [&](int i) LAMBDA {
      int expert = moves[2 * i], slot = moves[2 * i + 1];
      if (slot == LANDING) return;
      if (int evicted = table.owners[slot]) table.slot_of[evicted - 1] = 0;
      table.owners[slot] = expert + 1, table.slot_of[expert] = slot + 1;
    });
  }
  ExpertPart part = a.part[block_y()];
  int first = block_x() * FETCH_CELLS * PLAIN_THREADS + thread_index();
  if (first >= part.cells) return;
  _Pragma("nounroll") for (int i = 0; i < count; i++) {
    auto* source = (const Words<4>*)(part.host + moves[2 * i] * part.expert_bytes);
    auto* target = (Words<4>*)place_of(a, part, moves[2 * i], moves[2 * i + 1]);
    Words<4> cells[FETCH_CELLS];
    UNROLL for (int c = 0; c < FETCH_CELLS; c++) {
      if (first + c * PLAIN_THREADS < part.cells) cells[c] = source[first + c * PLAIN_THREADS];
    }
    UNROLL for (int c = 0; c < FETCH_CELLS; c++) {
      if (first + c * PLAIN_THREADS < part.cells) target[first + c * PLAIN_THREADS] = cells[c];
    }
  }
}
