// Prefill's one pass over the residual streams between two products:
//   values[s] += inject[s] * the sum over slots of share * addition, in slot order;
//   weighted[s] = rms(values[s]) * next_norm[s].
// A join that is deferred writes only `weighted`, and the next one adds both. The bits are the same.
#include "math.h"

using half4 = Vector<half, 4>;

INLINE float4 four_of(const half* row, int at) {
  return __builtin_convertvector(((const half4*)row)[at], float4);
}

// A block per row. A thread reads back only what it wrote itself.
template <int STREAMS>
INLINE void join_row(const Join& a) {
  const Residual& r = a.into;
  int row = block_x(), fours = r.width / 4;
  i64 first = (i64)row * r.streams * r.width;
  auto values = (float4*)(r.values + first);
  auto stream = [&](int s) LAMBDA { return min(s, r.streams - 1); };
  float weights[STREAMS], earlier_weights[STREAMS], squares[STREAMS] = {};
  UNROLL for (int s = 0; s < STREAMS; s++) {
    weights[s] = r.inject ? r.inject[row * r.streams + stream(s)] : r.gain;
    earlier_weights[s] = a.earlier ? a.earlier_inject[row * r.streams + stream(s)] : 0;
    if (a.deferred && thread_index() == 0) a.earlier_inject[row * r.streams + stream(s)] = weights[s];
  }
  auto joined = [&](int at, bool adds, auto visit) LAMBDA {
    float4 streams[STREAMS], sum = 0;
    UNROLL for (int s = 0; s < STREAMS; s++)
      streams[s] = values[stream(s) * fours + at];
    if (adds) {
      float4 earlier = a.earlier ? four_of(a.earlier + (i64)row * r.width, at) * HEADROOM : 0;
      _Pragma("unroll 4") for (int pair = row * a.slots; pair < row * a.slots + a.count; pair++) sum =
          fma<float4>(a.shares ? a.shares[pair] : 1, four_of(a.additions + (i64)pair * r.width, at), sum);
      UNROLL for (int s = 0; s < STREAMS; s++) {
        if (a.earlier) streams[s] = fma<float4>(earlier_weights[s], earlier, streams[s]);
        streams[s] = fma<float4>(weights[s], sum * HEADROOM, r.replaces ? 0 : streams[s]);
      }
    }
    UNROLL for (int s = 0; s < STREAMS; s++) {
      if (s < r.streams) visit(s, s * fours + at, streams[s]);
    }
  };
  _Pragma("nounroll") for (int at = thread_index(); at < fours; at += JOIN_THREADS) {
    joined(at, a.count, [&](int s, int place, float4 v) LAMBDA {
      if (a.count && !a.deferred) values[place] = v;
      squares[s] += fma(v.x, v.x, v.y * v.y) + fma(v.z, v.z, v.w * v.w);
    });
  }
  if (!r.next_norm) return;

  constexpr int WAVES = JOIN_THREADS / WAVE;
  static SHARED float by_wave[STREAMS][WAVES];
  UNROLL for (int s = 0; s < STREAMS; s++) {
    squares[s] = lanes_sum(squares[s]);
    if (lane_index() == 0) by_wave[s][wave_index()] = squares[s];
  }
  sync_shared();
  float scales[STREAMS];
  UNROLL for (int s = 0; s < STREAMS; s++)
    scales[s] =
        inverse_rms(lanes_sum(lane_index() < WAVES ? by_wave[s][lane_index() % WAVES] : 0), r.width, a.eps);
  _Pragma("nounroll") for (int at = thread_index(); at < fours; at += JOIN_THREADS) {
    joined(at, a.deferred, [&](int s, int place, float4 v) LAMBDA {
      ((half4*)(r.weighted + first))[place] = to_halves(v * scales[s] * ((const float4*)r.next_norm)[place]);
    });
  }
}

LEAN_KERNEL(JOIN_THREADS, 4) join_1(Join a) { join_row<1>(a); }
LEAN_KERNEL(JOIN_THREADS, 3) join_4(Join a) { join_row<4>(a); }
LEAN_KERNEL(JOIN_THREADS, 1) join_8(Join a) { join_row<MAX_STREAMS>(a); }
