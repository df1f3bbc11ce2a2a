// Attention among a picture's patches. No mask or cache stands between its two kernels, so the first writes
// keys and values just as the second's matrix steps take them.
//
// A GROUP of keys makes HALVES fragments: for each of its two tiles in turn, one half for each TILE
// dimensions. Their values make as many, one for each TILE dimensions. Past MAX_PATCH_HEAD a value is all
// ones, so the last sums are the softmax's total. A key past the end repeats the last, and its value is
// zeros.
#include "../vision.h"
#include "tiles.h"

constexpr int HALVES = PADDED_PATCH_HEAD / TILE, QUERY_GROUPS = (HALVES + 1) / 2;
constexpr int FRAGMENT_CELLS = TILE * GROUP_PIECES, GROUP_CELLS = 2 * HALVES * FRAGMENT_CELLS;
static_assert(PADDED_PATCH_HEAD - MAX_PATCH_HEAD == TILE / 2);

// Where a fragment has a row's piece, so that neighbouring lanes read neighbouring cells.
INLINE u32 cell_of(u32 row, u32 piece) {
  return LANE_PIECES == 1 ? row * GROUP_PIECES + piece : piece * TILE + row;
}

INLINE half8* cells_of(const PatchAttention& a, i64 head) {
  return (half8*)a.keys +
         head * divide_up(patch_count(a.grid), PATCH_CHUNK) * (PATCH_CHUNK / GROUP * GROUP_CELLS);
}

// Grid: groups of patches, by heads. A wave takes a patch at a time.
KERNEL(PLAIN_THREADS) split_heads(PatchAttention a) {
  static SHARED half8 staged[GROUP_CELLS];
  int head = block_y(), rows = patch_count(a.grid);
  u32 quarter = a.size / 4;
  _Pragma("nounroll") for (int i = thread_index(); i < GROUP_CELLS; i += PLAIN_THREADS) staged[i] = 0;
  sync_shared();
  _Pragma("nounroll") for (u32 key = wave_index(); key < GROUP; key += PLAIN_THREADS / WAVE) {
    i64 row = min<int>(block_x() * GROUP + key, rows - 1);
    bool is_real = block_x() * GROUP + key == row;
    Patch patch(a.grid, row);
    u32 summed = 0;  // its place among the inputs of the step over values
    UNROLL for (int i = 0; i < GROUP; i++)
      summed = summed_row(i / PIECE, i % PIECE) == (int)key ? i : summed;
    UNROLL for (int part = 0; part < 3; part++) {
      const float *x = a.projected[part] + row * a.stride + head * a.size,
                  *weight = part < 2 ? a.norm[part] : nullptr;
      auto value = [&](int i) LAMBDA { return x[i] + (a.bias[part] ? a.bias[part][head * a.size + i] : 0); };
      auto weighted = [&](int i) LAMBDA { return value(i) * (weight ? weight[i] : 1); };
      float scale = part ? 1 : a.scale, squares = 0;
      if (a.norm[0]) {
        for (int i = lane_index(); i < a.size; i += WAVE) squares += value(i) * value(i);
        scale *= inverse_rms(lanes_sum(squares), a.size, a.eps);
      }
      UNROLL for (u32 first = 0; first < PADDED_PATCH_HEAD; first += WAVE) {
        u32 i = first + lane_index(), at = min<u32>(i, a.size - 1);
        float result = weighted(at);
        if (part < 2 && a.angles) {
          u32 which = (at >= quarter) + (at >= 2 * quarter) + (at >= 3 * quarter),
              index = at - which * quarter;
          QuarterTurn turn(a, patch, which);
          result = turn(index, result, weighted(turn.partner * quarter + index));
        }
        half rounded = to_half(i == at ? result * scale : part == 2 && i >= MAX_PATCH_HEAD);
        auto stage = [&](u32 fragment, u32 fragment_row, u32 column) LAMBDA {
          ((half*)(staged + fragment * FRAGMENT_CELLS +
                   cell_of(fragment_row, column / PIECE)))[column % PIECE] = rounded;
        };
        u32 step = key / TILE * HALVES + i / TILE;
        if (part == 0 && is_real)
          a.queries[(row * a.heads + head) * QUERY_GROUPS * GROUP + first +
                    half_column(i / TILE % 2, i % TILE)] = rounded;
        if (part == 1 && i < PADDED_PATCH_HEAD) stage(step / 2, key % TILE, half_column(step % 2, i % TILE));
        if (part == 2 && i < PADDED_PATCH_HEAD && is_real) stage(HALVES + i / TILE, i % TILE, summed);
      }
    }
    int padding = a.heads * a.size + lane_index();
    if (!head && is_real && padding < a.y_stride) a.y[row * a.y_stride + padding] = 0;
  }
  sync_shared();
  half8* cells = cells_of(a, head) + (i64)block_x() * GROUP_CELLS;
  for (int i = thread_index(); i < GROUP_CELLS; i += PLAIN_THREADS) cells[i] = staged[i];
}

// A wave's queries, as the outputs of its matrix steps. TILES of them share each load of a fragment.
template <int STEPS, int TILES>
struct PatchAttender {
  static constexpr int GROUPS = PATCH_CHUNK / GROUP;
  // Scores may pass their reference by this much before all sums are scaled, which then is seldom.
  static constexpr float SLACK = 5;

  WeightFragment queries[TILES][QUERY_GROUPS];
  float8 sums[TILES][HALVES] = {};
  float reference[TILES][LANE_OUTPUTS];

  INLINE PatchAttender(const PatchAttention& a, int first) {
    constexpr int WIDTH = QUERY_GROUPS * GROUP;
    auto rows = rows_of(a.queries + block_y() * WIDTH, a.heads * WIDTH, first, patch_count(a.grid));
    UNROLL for (int t = 0; t < TILES; t++) {
      UNROLL for (int g = 0; g < QUERY_GROUPS; g++)
        queries[t][g] = load_weights(t * TILE, g * GROUP, rows);
      UNROLL for (float& each : reference[t])
        each = -1e30f;
    }
  }

  static INLINE InputFragment<TILE> fragment(const half8* cells, int group, int index) {
    return load_inputs<TILE, 1>(0, 0, [&](int row, int piece) LAMBDA {
      return (cells + cell_of(row, piece))[group * GROUP_CELLS + index * FRAGMENT_CELLS];
    });
  }

  INLINE void take(const half8* cells) {
    float8 scores[TILES][GROUPS][2] = {};
    UNROLL for (int i = 0; i < GROUPS * HALVES; i++) {
      auto keys = fragment(cells, i / HALVES, i % HALVES);
      UNROLL for (int j = 0; j < 2 * TILES; j++) {
        int t = j % TILES, k = j / TILES, tile = (i % HALVES * 2 + k) / HALVES,
            step = (i % HALVES * 2 + k) % HALVES;
        if (step < STEPS) half_step(scores[t][i / HALVES][tile], queries[t][step / 2], step % 2, keys, k);
      }
      if (i % 2) hold_back_loads(scores[TILES - 1][i / HALVES][i % HALVES * 2 / HALVES]);
    }
    follow(scores);
    UNROLL for (int g = 0; g < GROUPS; g++) {
      WeightFragment weights[TILES];
      UNROLL for (int t = 0; t < TILES; t++) {
        UNROLL for (int i = 0; i < 2 * LANE_OUTPUTS * OUTPUT_SUMS; i++) {
          int o = i / 2 / OUTPUT_SUMS, s = sum_of(o, i / 2 % OUTPUT_SUMS);
          scores[t][g][i % 2][s] = fast_exp2(fma(scores[t][g][i % 2][s], LOG2_E, -LOG2_E * reference[t][o]));
        }
        weights[t] = from_sums(scores[t][g]);
      }
      UNROLL for (int i = 0; i < HALVES; i++) {
        auto values = fragment(cells, g, HALVES + i);
        UNROLL for (int t = 0; t < TILES; t++)
          matrix_step(sums[t][i], weights[t], values);
        if (i % 2) hold_back_loads(sums[TILES - 1][i]);
      }
    }
  }

  // Raises each query's reference to its largest score, if any has passed its own by too much.
  INLINE void follow(const float8 (&scores)[TILES][GROUPS][2]) {
    float tops[TILES * LANE_OUTPUTS];
    bool passed = false;
    UNROLL for (int q = 0; q < TILES * LANE_OUTPUTS; q++) {
      int t = q / LANE_OUTPUTS, o = q % LANE_OUTPUTS;
      tops[q] = reference[t][o];
      UNROLL for (int i = 0; i < 2 * GROUPS * OUTPUT_SUMS; i++)
        tops[q] = max(tops[q], scores[t][i % GROUPS][i / GROUPS % 2][sum_of(o, i / GROUPS / 2)]);
      passed |= tops[q] > reference[t][o] + SLACK;
    }
    if (!ballot(passed)) return;
    UNROLL for (int q = 0; q < TILES * LANE_OUTPUTS; q++) {
      int t = q / LANE_OUTPUTS, o = q % LANE_OUTPUTS;
      float top = across_rows(tops[q], [](float x, float y) LAMBDA { return max(x, y); });
      float factor = exp(reference[t][o] - top);
      UNROLL for (int i = 0; i < HALVES * OUTPUT_SUMS; i++)
        sums[t][i / OUTPUT_SUMS][sum_of(o, i % OUTPUT_SUMS)] *= factor;
      reference[t][o] = top;
    }
  }

  INLINE void write(const PatchAttention& a, int first) const {
    UNROLL for (int q = 0; q < TILES * LANE_OUTPUTS; q++) {
      int t = q / LANE_OUTPUTS, o = q % LANE_OUTPUTS, row = first + t * TILE + lane_output(lane_index()) + o;
      float scale = reciprocal(sums[t][HALVES - 1][sum_of(o, OUTPUT_SUMS - 1)]);
      half* y = a.y + (i64)row * a.y_stride + block_y() * a.size;
      UNROLL for (int i = 0; i < HALVES * OUTPUT_SUMS; i++) {
        int s = sum_of(o, i % OUTPUT_SUMS), dimension = i / OUTPUT_SUMS * TILE + sum_row(s);
        if (row < patch_count(a.grid) && dimension < a.size)
          y[dimension] = to_half(sums[t][i / OUTPUT_SUMS][s] * scale);
      }
    }
  }
};

// Grid: runs of queries, by heads. The block stages a chunk, and fetches the next while it uses that.
template <int SIZE>
INLINE void attend_patches(const PatchAttention& a) {
  // RDNA3's wide fragments leave registers for one tile, so its blocks go through the keys twice.
  constexpr int TILES = LANE_PIECES < 4 ? 2 : 1, QUERIES = PLAIN_THREADS / WAVE * TILES * TILE;
  constexpr int CHUNK_CELLS = PATCH_CHUNK / GROUP * GROUP_CELLS, THREAD_CELLS = CHUNK_CELLS / PLAIN_THREADS;
  static_assert(CHUNK_CELLS % PLAIN_THREADS == 0);
  static SHARED half8 slabs[2][CHUNK_CELLS];
  int rows = patch_count(a.grid), chunks = divide_up(rows, PATCH_CHUNK), parity = 0;
  int end = min(rows, (block_x() + 1) * PATCH_QUERIES);
  const half8* cells = cells_of(a, block_y());
  _Pragma("nounroll") for (int first = block_x() * PATCH_QUERIES; first < end; first += QUERIES) {
    int own = first + uniform(wave_index()) * TILES * TILE;
    PatchAttender<(SIZE + TILE - 1) / TILE, TILES> wave(a, own);
    half8 fetched[THREAD_CELLS];
    auto fetch = [&](int chunk) LAMBDA {
      UNROLL for (int i = 0; i < THREAD_CELLS; i++)
        fetched[i] = (cells + (i64)chunk * CHUNK_CELLS)[i * PLAIN_THREADS + thread_index()];
    };
    fetch(0);
    _Pragma("nounroll") for (int chunk = 0; chunk < chunks; chunk++, parity ^= 1) {
      UNROLL for (int i = 0; i < THREAD_CELLS; i++)
        slabs[parity][i * PLAIN_THREADS + thread_index()] = fetched[i];
      fetch(min(chunk + 1, chunks - 1));
      sync_shared();
      if (own < rows) wave.take(slabs[parity]);
    }
    wave.write(a, own);
  }
}

LEAN_KERNEL(PLAIN_THREADS, 1) attend_patches_64(PatchAttention a) { attend_patches<64>(a); }
LEAN_KERNEL(PLAIN_THREADS, 1) attend_patches_72(PatchAttention a) { attend_patches<MAX_PATCH_HEAD>(a); }
