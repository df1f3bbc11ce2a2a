// The ops of a pass that holds many texts. Each grid's first axis is their groups. All work is cut by
// position in a text, so its neighbours change no bit.
#include "../texts.h"

#include "columns.h"
#include "tiles.h"

INLINE TextGroup own_group(const TextTable& table) { return load_uniform(table.groups + block_x()); }

KERNEL(PLAIN_THREADS) text_places(TextPlaces a) {
  TextGroup group = own_group(a.table);
  for (int row = wave_index(); row < group_rows(group); row += PLAIN_THREADS / WAVE) {
    for (int column = lane_index(); column < a.width; column += WAVE) add_place(a, group, row, column);
  }
}

KERNEL(PLAIN_THREADS) pool_texts(TextPooling a) {
  TextGroup group = own_group(a.table);
  if (group.position || !group.length) return;
  PooledRows rows(a, group);
  each_column(a.width, [&](int column) LAMBDA {
    float sum = 0;
    _Pragma("unroll 4") for (i64 row = 0; row < rows.count; row++) sum += rows.first[row * a.width + column];
    a.y[(i64)block_x() * a.width + column] = sum * reciprocal(rows.count);
  });
}

// Grid: groups, by all heads. A few neighbouring lanes share a row. Values are stored transposed, with their
// rows in the order in which the scores' sums hold them.
KERNEL(PLAIN_THREADS) split_texts(TextAttention a) {
  constexpr int LANES = PLAIN_THREADS / GROUP;
  static SHARED float staged[GROUP][MAX_TEXT_HEAD + 4];
  TextGroup group = own_group(a.table);
  if (!group.length) return;
  TextHead head(a, block_y());
  int row = (u32)thread_index() / LANES, lane = (u32)thread_index() % LANES, start = block_y() * a.size;
  const float* x = a.projected + row_in_pass(group, row) * a.stride + start;
  auto each_four = [&](auto work) LAMBDA {
    _Pragma("nounroll") for (int at = 0; at < a.size; at += 4 * LANES)
        work(at + 4 * lane, *(float4*)(staged[row] + at + 4 * lane));
  };
  float squares = 0;
  each_four([&](int at, float4& kept) LAMBDA {
    float4 v = kept = *(const float4*)(x + at) + (a.bias ? *(const float4*)(a.bias + start + at) : 0);
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  });
  squares = lanes_sum<LANES>(squares);
  float scale = (head.is_query ? a.scale : 1) * (head.norm ? inverse_rms(squares, a.size, a.eps) : 1);
  each_four([&](int at, float4& kept)
                LAMBDA { kept *= scale * (head.norm ? *(const float4*)(head.norm + at) : 1); });
  sync_shared();
  for (int pair = lane; !head.is_value && pair < a.rope_pairs; pair += LANES)
    turn_pair(a, row_in_pass(group, row) - group.text_row, staged[row], pair);
  sync_shared();
  half* target = split_head(a, a.split, block_x(), block_y());
  if (!head.is_value)
    return each_four([&](int at, float4& kept)
                         LAMBDA { *(Vector<half, 4>*)(target + row * a.size + at) = to_halves(kept); });
  for (u32 i = thread_index(); i < a.size * GROUP_PIECES; i += PLAIN_THREADS) {
    float8 values;
    UNROLL for (int j = 0; j < PIECE; j++)
      values[j] = staged[summed_row(i % GROUP_PIECES, j)][i / GROUP_PIECES];
    ((half8*)target)[i] = to_halves(values);
  }
}

// Grid: groups, by the queries' heads. A wave has a tile of the group's queries, as the outputs of its matrix
// steps.
template <int SIZE>
INLINE void attend_texts(const TextAttention& a) {
  TextGroup group = own_group(a.table);
  int first = uniform(wave_index()) * TILE, own = first + lane_output(lane_index()),
      keys_at = key_head(a, block_y());
  if (first >= group_rows(group)) return;
  auto rows_in = [&](int number, int head, int stride) LAMBDA {
    const half* start = split_head(a, a.split, number, head);
    return [=](u32 row, u32 column) LAMBDA { return eight_halves(start + (row * stride + column)); };
  };
  WeightFragment queries[SIZE / GROUP];
  UNROLL for (int g = 0; g < SIZE / GROUP; g++)
    queries[g] = load_weights(first, g * GROUP, rows_in(block_x(), block_y(), SIZE));
  float8 sums[SIZE / TILE] = {};
  float largest[LANE_OUTPUTS], total[LANE_OUTPUTS] = {};
  UNROLL for (float& each : largest)
    each = -1e30f;

  int end = a.causal ? group.position + 1 : group.length, other = block_x() - (u32)group.position / GROUP;
  _Pragma("nounroll") for (int position = 0; position < end; position += GROUP, other++) {
    float8 scores[2] = {};
    UNROLL for (int i = 0; i < 2 * SIZE / GROUP; i++) {
      matrix_step(scores[i % 2], queries[i / 2],
                  load_inputs<TILE>(i % 2 * TILE, i / 2 * GROUP, rows_in(other, keys_at, SIZE)));
      if (i % 2) hold_back_loads(scores[1]);
    }
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
      int seen = (a.causal ? group.position + own + o + 1 : group.length) - position;
      float top = largest[o];
      UNROLL for (int i = 0; i < 2 * OUTPUT_SUMS; i++) {
        int s = sum_of(o, i / 2);
        if (i % 2 * TILE + sum_row(s) >= seen) scores[i % 2][s] = -INFINITE;
        top = max<float>(top, scores[i % 2][s]);
      }
      top = across_rows(top, [](float x, float y) LAMBDA { return max(x, y); });
      float factor = exp(largest[o] - top);
      largest[o] = top, total[o] *= factor;
      UNROLL for (int i = 0; i < 2 * OUTPUT_SUMS; i++)
        total[o] += scores[i % 2][sum_of(o, i / 2)] = exp(scores[i % 2][sum_of(o, i / 2)] - top);
      UNROLL for (int i = 0; i < SIZE / TILE * OUTPUT_SUMS; i++)
        sums[i / OUTPUT_SUMS][sum_of(o, i % OUTPUT_SUMS)] *= factor;
    }
    WeightFragment weights = from_sums(scores);
    UNROLL for (int i = 0; i < SIZE / TILE; i++) {
      matrix_step(sums[i], weights,
                  load_inputs<TILE>(i * TILE, 0, rows_in(other, keys_at + a.kv_heads, GROUP)));
      if (i % 2) hold_back_loads(sums[i]);
    }
  }
  UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
    float scale = reciprocal(across_rows(total[o], [](float x, float y) LAMBDA { return x + y; }));
    half* y = a.y + (row_in_pass(group, own + o) * a.heads + block_y()) * SIZE;
    if (own + o >= group_rows(group)) continue;
    UNROLL for (int i = 0; i < SIZE / TILE * OUTPUT_SUMS; i++) {
      int s = sum_of(o, i % OUTPUT_SUMS);
      y[i / OUTPUT_SUMS * TILE + sum_row(s)] = to_half(sums[i / OUTPUT_SUMS][s] * scale);
    }
  }
}

constexpr int GROUP_THREADS = GROUP / TILE * WAVE;
KERNEL(GROUP_THREADS) attend_texts_32(TextAttention a) { attend_texts<32>(a); }
KERNEL(GROUP_THREADS) attend_texts_64(TextAttention a) { attend_texts<64>(a); }
KERNEL(GROUP_THREADS) attend_texts_128(TextAttention a) { attend_texts<MAX_TEXT_HEAD>(a); }
