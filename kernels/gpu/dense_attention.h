// Attention for queries that share a KV head, and each see one run of its positions.
//
// The block stages a chunk's keys, and then its values, in shared memory, and fetches each slab while it uses
// the last. A wave has a tile of queries as the outputs of its matrix steps, so their scores, running
// softmax and sums never leave its registers. Chunks start at multiples of their length, and one that a query
// does not see changes none of its bits. So those depend on its own position alone.
#pragma once

#include "attention.h"

// The queries of one KV head, row after row, from number `first` on. Those past `count` repeat the last.
struct QueryRun {
  const Attention& a;
  Span span;
  int kv_head, first, count;

  INLINE u32 group() const { return a.heads / a.kv_heads; }
  INLINE int row(int i) const { return span.first_row + (first + min(i, count - 1)) / group(); }
  INLINE int head(int i) const { return kv_head * group() + (first + min(i, count - 1)) % group(); }
  INLINE Positions seen(int i) const { return positions_seen(a, span, row(i)); }
  INLINE Positions seen_by_any() const { return {uniform(seen(0).begin), uniform(seen(count - 1).end)}; }
  INLINE Positions seen_by_all() const { return {uniform(seen(count - 1).begin), uniform(seen(0).end)}; }
};

// SLICES waves score the same queries, and each sums a slice of their dimensions. With DEEP, both slabs of
// the next chunk are on their way at once.
template <int SIZE, int THREADS, int SLICES, bool DEEP>
struct DenseAttender {
  static constexpr int QUERIES = THREADS / WAVE / SLICES * TILE, CHUNK = dense_chunk(SIZE);
  static constexpr int PARTS = HEAD_PARTS<SIZE>, WIDTH = SIZE / PARTS, GROUPS = WIDTH / GROUP;
  static constexpr int VALUE_TILES = WIDTH / TILE / SLICES, STEPS = CHUNK / GROUP;
  // A thread stages KEY_PIECES pieces of keys, and DIMS dimensions of a piece of tokens' values.
  static constexpr int KEY_PIECES = CHUNK * WIDTH / PIECE / THREADS, DIMS = KEY_PIECES;
  static constexpr bool HOLDS_QUERIES = SIZE * LANE_PIECES * LANE_OUTPUTS <= 256 * (SIZE == 256 ? SLICES : 1);
  static constexpr float LOWEST = -1e30f;  // finite, so that a chunk of unseen tokens gives weights of 0

  // A slab is fragments of TILE rows by one group. Two are interleaved in rows of an odd number of pieces, so
  // that no two lanes of a load or store meet in a bank.
  static constexpr int ROW_PIECES = 2 * GROUP_PIECES + 1, FRAGMENTS = CHUNK * WIDTH / TILE / GROUP;
  static INLINE half8* slab(int parity) {
    static SHARED half8 slabs[2][FRAGMENTS / 2 * TILE * ROW_PIECES];
    return slabs[parity];
  }
  static INLINE u32 place(u32 fragment, u32 row, u32 piece) {
    return (fragment / 2 * TILE + row) * ROW_PIECES + 2 * piece + fragment % 2;
  }
  static INLINE InputFragment<TILE> fragment(const half8* slab, int index) {
    return load_inputs<TILE, 1>(
        0, 0, [&](int row, int piece) LAMBDA { return (slab + place(0, row, piece))[place(index, 0, 0)]; });
  }

  // The first of the DIMS neighbouring dimensions that a row of value tiles `first` onwards stands for.
  INLINE int dimension(int first, int row) const {
    return part * WIDTH + slice() * VALUE_TILES * TILE + (first / DIMS * TILE + row) * DIMS;
  }
  static INLINE int slice() { return (u32)wave_index() % SLICES; }
  static INLINE int query(int output) {
    u32 thread = thread_here();
    return thread / WAVE / SLICES * TILE + lane_output(thread % WAVE) + output;
  }

  float8 sums[VALUE_TILES] = {};
  float largest[LANE_OUTPUTS], total[LANE_OUTPUTS] = {};
  int part;

  // Takes every `stride`th chunk from the one at position `first` on.
  INLINE DenseAttender(const QueryRun& run, int part, int first, int stride) : part(part) {
    const Attention& a = run.a;
    LayerCache cache(a, run.span);
    bool byte_keys = MAY_BE_EIGHT_BIT && a.eight_bit_keys,
         byte_values = MAY_BE_EIGHT_BIT && a.eight_bit_values;
    CachedHead keys = cache.head(a, cache.keys_at, run.kv_head, byte_keys),
               values = cache.head(a, cache.values_at, run.kv_head, byte_values);
    Positions any = run.seen_by_any(), all = run.seen_by_all();
    bool has_queries = uniform(wave_index()) / SLICES * TILE < run.count;
    u32 starts[LANE_OUTPUTS];
    each_query([&](int o) LAMBDA {
      largest[o] = LOWEST;
      starts[o] = ((run.row(query(o)) - run.row(0)) * a.heads + run.head(query(o))) * SIZE +
                  lane_piece(lane_index(), 0) * PIECE;
    });
    const half* queries = a.queries + (i64)uniform(run.row(0)) * a.heads * SIZE;
    auto load_queries = [&](int column) LAMBDA {
      WeightFragment q;
      UNROLL for (int i = 0; i < LANE_OUTPUTS * LANE_PIECES; i++) {
        u32 start = starts[i / LANE_PIECES] + lane_piece(0, i % LANE_PIECES) * PIECE;
        q.at[i / LANE_PIECES][i % LANE_PIECES] = eight_halves(queries + start + column);
      }
      return q;
    };

    // Calls fetch(head, offset), where offset(token) is a chunk's token in that head. Memory outside the run
    // of positions may hold anything, so tokens there repeat the nearest inside it.
    auto in_chunk = [&](int chunk, CachedHead head, bool bytes, auto fetch) LAMBDA {
      int begin = min(max(chunk, any.begin), any.end - 1),
          start = cache.slots ? uniform(cache.slot(begin)) : begin;
      if (chunk == begin && chunk + CHUNK <= any.end && start + CHUNK <= cache.capacity)
        return fetch(head.from((i64)start * SIZE, bytes), [](u32 token) LAMBDA { return token * SIZE; });
      fetch(head, [&](int token) LAMBDA {
        u32 slot = start + min(max(chunk - begin + token, 0), any.end - 1 - begin);
        return (i64)min(slot, slot - cache.capacity) * SIZE;
      });
    };
    constexpr u32 TOKEN_PIECES = WIDTH / PIECE, TOKEN_RUNS = WIDTH / DIMS;
    Stored<PIECE> fetched_keys[KEY_PIECES];
    Stored<DIMS> fetched_values[PIECE];
    auto fetch_keys = [&](int chunk, int key_part) LAMBDA {
      in_chunk(chunk, keys, byte_keys, [&](CachedHead head, auto offset) LAMBDA {
        u32 thread = thread_here(), column = key_part * WIDTH + thread % TOKEN_PIECES * PIECE;
        UNROLL for (int i = 0; i < KEY_PIECES; i++)
          fetched_keys[i] = {head, offset(thread / TOKEN_PIECES + i * (THREADS / TOKEN_PIECES)) + column,
                             byte_keys};
      });
    };
    auto fetch_values = [&](int chunk) LAMBDA {
      in_chunk(chunk, values, byte_values, [&](CachedHead head, auto offset) LAMBDA {
        u32 thread = thread_here(), piece = thread / TOKEN_RUNS,
            column = part * WIDTH + thread % TOKEN_RUNS * DIMS;
        u32 first = piece / GROUP_PIECES * GROUP + summed_row(piece % GROUP_PIECES, 0);
        UNROLL for (int i = 0; i < PIECE; i++)
          fetched_values[i] = {head, offset(first + summed_row(0, i)) + column, byte_values};
      });
    };
    auto stage_keys = [&](half8* slab) LAMBDA {
      u32 thread = thread_here(), piece = thread % TOKEN_PIECES;
      UNROLL for (int i = 0; i < KEY_PIECES; i++) {
        u32 token = thread / TOKEN_PIECES + i * (THREADS / TOKEN_PIECES);
        slab[place(token / TILE * GROUPS + piece / GROUP_PIECES, token % TILE, piece % GROUP_PIECES)] =
            fetched_keys[i].halves(byte_keys);
      }
    };
    auto stage_values = [&](half8* slab) LAMBDA {
      u32 thread = thread_here(), piece = thread / TOKEN_RUNS, run = thread % TOKEN_RUNS;
      Vector<half, DIMS> by_token[PIECE];
      UNROLL for (int i = 0; i < PIECE; i++) {
        // Or the compiler would start to transpose them as soon as they are asked for.
        UNROLL for (int w = 0; w < Stored<DIMS>::WORDS; w++)
          fetched_values[i].words[w] = from_here(fetched_values[i].words[w]);
        by_token[i] = fetched_values[i].halves(byte_values);
      }
      u32 first =
          place(piece / GROUP_PIECES * (WIDTH / TILE) + run / TILE * DIMS, run % TILE, piece % GROUP_PIECES);
      UNROLL for (int d = 0; d < DIMS; d++) {
        half8 tokens;
        UNROLL for (int i = 0; i < PIECE; i++)
          tokens[i] = by_token[i][d];
        slab[first + place(d, 0, 0)] = tokens;
      }
    };

    fetch_keys(first, 0);
    if (DEEP) {
      fetch_values(first);
    } else if (thread_index() == 0 && !byte_values) {
      int begin = max(first, any.begin), slot = cache.slot(begin);
      int count = min(min(first + CHUNK, any.end) - begin, (int)cache.capacity - slot);
      prefetch_cells(values.halves() + (i64)slot * SIZE, count * (SIZE / PIECE));
    }
    WeightFragment held[GROUPS];
    UNROLL for (int g = 0; g < GROUPS * HOLDS_QUERIES; g++)
      held[g] = load_queries(g * GROUP);
    int parity = 0;
    _Pragma("nounroll") for (int chunk = first; chunk < any.end; chunk += stride * CHUNK) {
      float8 scores[STEPS][2] = {};
      each_query([&](int o) LAMBDA { starts[o] = from_here(starts[o]); });
      UNROLL for (int key_part = 0; key_part < PARTS; key_part++, parity ^= 1) {
        stage_keys(slab(parity));
        if (key_part + 1 < PARTS) {
          fetch_keys(chunk, key_part + 1);
        } else {
          DEEP ? fetch_keys(chunk + stride * CHUNK, 0) : fetch_values(chunk);
        }
        sync_shared();
        if (!has_queries) continue;
        UNROLL for (int g = 0; g < GROUPS; g++) {
          WeightFragment q = HOLDS_QUERIES ? held[g] : load_queries(key_part * WIDTH + g * GROUP);
          UNROLL for (int i = 0; i < 2 * STEPS; i++) {
            matrix_step(scores[i / 2][i % 2], q, fragment(slab(parity), i * GROUPS + g));
            if (i % 2 || WIDTH > 128) hold_back_loads(scores[i / 2][0]), hold_back_loads(scores[i / 2][1]);
          }
        }
      }
      stage_values(slab(parity));
      DEEP ? fetch_values(chunk + stride * CHUNK) : fetch_keys(chunk + stride * CHUNK, 0);
      WeightFragment weights[STEPS] = {};
      if (has_queries) {
        if (chunk < all.begin || chunk + CHUNK > all.end) hide_unseen(scores, run, chunk);
        soften(scores);
        UNROLL for (int i = 0; i < STEPS; i++)
          weights[i] = from_sums(scores[i]);
      }
      sync_shared();
      if (has_queries) {
        UNROLL for (int i = 0; i < STEPS * VALUE_TILES; i++) {
          auto v = fragment(slab(parity) + slice() * place(VALUE_TILES, 0, 0),
                            i / VALUE_TILES * (WIDTH / TILE) + i % VALUE_TILES);
          matrix_step(sums[i % VALUE_TILES], weights[i / VALUE_TILES], v);
          if (i % 2) hold_back_loads(sums[i % VALUE_TILES - 1]), hold_back_loads(sums[i % VALUE_TILES]);
        }
      }
      parity ^= 1;
    }
    each_query([&](int o) LAMBDA {
      total[o] = across_rows(total[o], [](float x, float y) LAMBDA { return x + y; });
    });
  }

  // The thread's index, made opaque. Otherwise every address is computed ahead of the loop, and spills.
  static INLINE u32 thread_here() { return from_here(thread_index()) & (THREADS - 1); }

  template <class Visit>
  static INLINE void each_query(Visit visit) {
    UNROLL for (int i = 0; i < LANE_OUTPUTS; i++)
      visit(i);
  }

  // Replaces each of the lane's scores of one query by change(score, its token less the lane's first).
  template <class Change>
  static INLINE void each_score(float8 (&scores)[STEPS][2], int output, Change change) {
    UNROLL for (int i = 0; i < 2 * STEPS * OUTPUT_SUMS; i++) {
      int tile = i / OUTPUT_SUMS, s = sum_of(output, i % OUTPUT_SUMS);
      scores[tile / 2][tile % 2][s] = change(scores[tile / 2][tile % 2][s], tile * TILE + sum_row_offset(s));
    }
  }

  static INLINE void hide_unseen(float8 (&scores)[STEPS][2], const QueryRun& run, int chunk) {
    each_query([&](int o) LAMBDA {
      auto [begin, end] = run.seen(query(o));
      u32 first = chunk + from_here(sum_row(0)) - begin, count = max(end - begin, 0);
      each_score(scores, o,
                 [&](float score, int token) LAMBDA { return first + token < count ? score : -INFINITE; });
    });
  }

  // Turns scores into weights, under each query's running maximum.
  INLINE void soften(float8 (&scores)[STEPS][2]) {
    float steepness = inverse_root(SIZE) * LOG2_E, factors[LANE_OUTPUTS];
    bool risen = false;
    each_query([&](int o) LAMBDA {
      float top = largest[o], sum = 0;
      each_score(scores, o, [&](float score, int) LAMBDA { return top = max(top, score), score; });
      top = across_rows(top, [](float x, float y) LAMBDA { return max(x, y); });
      float offset = -top * steepness;
      each_score(scores, o, [&](float score, int) LAMBDA {
        float weight = fast_exp2(fma(score, steepness, offset));
        return sum += weight, weight;
      });
      factors[o] = fast_exp2((largest[o] - top) * steepness);
      total[o] = fma(total[o], factors[o], sum);
      risen |= top > largest[o];
      largest[o] = top;
    });
    if (!ballot(risen)) return;
    each_query([&](int o) LAMBDA {
      UNROLL for (int i = 0; i < VALUE_TILES * OUTPUT_SUMS; i++)
        sums[i / OUTPUT_SUMS][sum_of(o, i % OUTPUT_SUMS)] *= factors[o];
    });
  }

  // Calls visit(first dimension, DIMS sums) for all that the lane has of one query.
  template <class Visit>
  INLINE void each_sum(int o, Visit visit) const {
    int row = from_here(sum_row(0));
    UNROLL for (int i = 0; i < VALUE_TILES / DIMS * OUTPUT_SUMS; i++) {
      int first = i / OUTPUT_SUMS * DIMS, s = sum_of(o, i % OUTPUT_SUMS);
      Vector<float, DIMS> values;
      UNROLL for (int d = 0; d < DIMS; d++)
        values[d] = sums[first + d][s];
      visit(dimension(first, row + sum_row_offset(s)), values);
    }
  }
};
