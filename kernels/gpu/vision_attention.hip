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

// Grid: groups of patches, by heads, by queries, keys and values. A few neighbouring lanes share a patch.
KERNEL(PLAIN_THREADS) split_heads(PatchAttention a) {
  constexpr int LANES = PLAIN_THREADS / GROUP, WIDTH = QUERY_GROUPS * GROUP, FOURS = WIDTH / 4 / LANES;
  static SHARED float staged[GROUP][WIDTH + 4];
  int head = block_y(), part = block_z(), rows = patch_count(a.grid), first = block_x() * GROUP;
  int key = (u32)thread_index() / LANES, lane = (u32)thread_index() % LANES;
  i64 row = min(first + key, rows - 1);
  auto own = [&](const float* const(&parts)[3]) LAMBDA {
    return part == 0 ? parts[0] : part == 1 ? parts[1] : parts[2];
  };
  const float *x = own(a.projected) + row * a.stride, *bias = own(a.bias),
              *weight = own({a.norm[0], a.norm[1]});
  float4 values[FOURS];
  float squares = 0;
  UNROLL for (int i = 0; i < FOURS; i++) {
    int at = 4 * (i * LANES + lane), column = head * a.size + min(at, a.size - 4);
    float4 v = values[i] = *(const float4*)(x + column) + (bias ? *(const float4*)(bias + column) : 0);
    if (at < a.size) squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  squares = lanes_sum<LANES>(squares);
  float scale = (part ? 1 : a.scale) * (a.norm[0] ? inverse_rms(squares, a.size, a.eps) : 1);
  UNROLL for (int i = 0; i < FOURS; i++) {
    int at = 4 * (i * LANES + lane);
    float4 v = part == 2 && at >= MAX_PATCH_HEAD ? 1.0f : 0.0f;
    if (at < a.size) v = values[i] * scale * (weight ? *(const float4*)(weight + at) : 1);
    *(float4*)(staged[key] + at) = part == 2 && first + key >= rows ? 0 : v;
  }
  sync_shared();
  UNROLL for (int pair = 0; pair < 2; pair++) {
    QuarterTurn turn(a, Patch(a.grid, row), pair);
    for (int i = lane; part < 2 && a.angles && i < a.size / 4; i += LANES) turn(staged[key], i);
  }
  sync_shared();
  half8* cells = cells_of(a, head) + (i64)block_x() * GROUP_CELLS;
  if (part == 2) {
    for (u32 i = thread_index(); i < HALVES * FRAGMENT_CELLS; i += PLAIN_THREADS) {
      u32 dimension = i / GROUP_PIECES, piece = i % GROUP_PIECES;
      float8 keys;
      UNROLL for (int j = 0; j < PIECE; j++)
        keys[j] = staged[summed_row(piece, j)][dimension];
      cells[(HALVES + dimension / TILE) * FRAGMENT_CELLS + cell_of(dimension % TILE, piece)] =
          to_halves(keys);
    }
    return;
  }
  UNROLL for (int i = 0; i < FOURS; i++) {
    u32 at = 4 * (i * LANES + lane), step = at / TILE + part * (key / TILE * HALVES);
    u32 column = half_column(step % 2, at % TILE);
    half* query = a.queries + (row * a.heads + head) * WIDTH + i * GROUP + column;
    half* cell =
        (half*)(cells + step / 2 * FRAGMENT_CELLS + cell_of(key % TILE, column / PIECE)) + column % PIECE;
    if (part ? at < PADDED_PATCH_HEAD : first + key < rows)
      *(Vector<half, 4>*)(part ? cell : query) = to_halves(*(const float4*)(staged[key] + at));
  }
  for (int i = a.heads * a.size + lane; !head && !part && first + key < rows && i < a.y_stride; i += LANES)
    a.y[row * a.y_stride + i] = 0;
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
