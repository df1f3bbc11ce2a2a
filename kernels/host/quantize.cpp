// Rounds weights of any format to Q8_0, Q6_K, Q5_0 or Q4_K.
//
// A span is the weights that share a scale. Each tries several grids, refits the scale to the codes that a
// grid gave by least squares, and keeps the least squared error. Eight spans are searched at once, one in
// each lane of a vector.
#include "../formats/formats.h"

namespace {

constexpr int LANES = 8, CHUNK = 256;  // a chunk is one K block, or a small block for each lane
constexpr float ROUNDER = 3 << 22;     // adding it leaves a float no bits for a fraction

// Unlike min and max these turn a NaN into `low`, and are one instruction each.
INLINE float8 nearest(float8 x, float8 low, float8 high) {
  x = x > low ? x : low;
  return (x < high ? x : high) + ROUNDER - ROUNDER;
}

INLINE float8 ratio(float8 a, float8 b) { return b != 0 ? a / b : 0; }

INLINE float8 as_halves(float8 x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = to_half(x[lane]);
  return x;
}

INLINE float farthest(float8 x, float far = 0) {
  for (int lane = 0; lane < LANES; lane++)
    far = __builtin_fabsf(x[lane]) > __builtin_fabsf(far) ? x[lane] : far;
  return far;
}

INLINE void put_half(u8* at, float value) {
  half rounded = to_half(value);
  __builtin_memcpy(at, &rounded, sizeof rounded);
}

// weight = scale * code + offset
struct Grid {
  float8 scale = 0, offset = 0, error = INFINITE;

  INLINE void keep_better(const Grid& other) {
    auto better = other.error < error;
    scale = better ? other.scale : scale;
    offset = better ? other.offset : offset;
    error = better ? other.error : error;
  }
};

template <int SPAN, int LOW, int HIGH, bool OFFSET = false>
struct Spans {
  float8 x[SPAN], sum = 0, least = 0, most = 0;

  INLINE Spans(const float* weights) {
    for (int i = 0; i < SPAN; i++) {
      for (int lane = 0; lane < LANES; lane++) x[i][lane] = weights[lane * SPAN + i];
      sum += x[i];
      least = x[i] < least ? x[i] : least;
      most = x[i] > most ? x[i] : most;
    }
  }

  INLINE float8 code(int i, float8 inverse, float8 offset) const {
    return nearest((OFFSET ? x[i] - offset : x[i]) * inverse, LOW, HIGH);
  }

  // The error leaves out the weights' own squares, which no grid changes.
  template <bool REFIT>
  Grid attempt(float8 scale, float8 offset = 0) const {
    float8 inverse = ratio(1, scale), q = 0, qq = 0, qx = 0;
    for (int i = 0; i < SPAN; i++) {
      float8 c = code(i, inverse, offset);
      q += c, qq += c * c, qx += c * x[i];
    }
    if (REFIT && OFFSET) {
      float8 spread = SPAN * qq - q * q;
      offset = spread > 0 ? (qq * sum - q * qx) / spread : offset;
      offset = offset < 0 ? offset : 0;  // the format stores only its size
    }
    if (REFIT) scale = ratio(qx - offset * q, qq);
    return {scale, offset, scale * (scale * qq - 2 * qx) + offset * (SPAN * offset + 2 * (scale * q - sum))};
  }

  // Grids that put the farthest weight near the lowest code, where there is one more than at the top.
  Grid symmetric(int reach, float step) const {
    float8 far = most > -least ? most : least;
    Grid best;
    for (int i = -reach; i <= reach; i++) best.keep_better(attempt<true>(far / (LOW + i * step)));
    return best;
  }

  // Grids that span a little more or less than the weights do, from either end.
  Grid shifted() const {
    Grid best;
    for (float codes = HIGH - 1; codes <= HIGH + 1.5f; codes += 0.25f) {
      float8 scale = (most - least) / codes;
      best.keep_better(attempt<true>(scale, least));
      best.keep_better(attempt<true>(scale, most - HIGH * scale));
    }
    for (int i = 0; i < 2; i++) best.keep_better(attempt<true>(best.scale, best.offset));
    return best;
  }

  // In the weights' order, and raised by `zero`.
  INLINE void write_codes(const Grid& grid, int zero, u8* codes) const {
    float8 inverse = ratio(1, grid.scale);
    for (int i = 0; i < SPAN; i++) {
      float8 c = code(i, inverse, grid.offset);
      for (int lane = 0; lane < LANES; lane++) codes[lane * SPAN + i] = (int)c[lane] + zero;
    }
  }
};

// Each of these writes a chunk's blocks over zeros, as the format's header in ../formats reads them.

void encode(Q8_0, const float* weights, u8* out) {
  Spans<GROUP, -127, 127> spans(weights);
  Grid grid = {as_halves(max(spans.most, -spans.least) / 127)};
  u8 codes[CHUNK];
  spans.write_codes(grid, 0, codes);
  for (int lane = 0; lane < LANES; lane++, out += Q8_0::BYTES) {
    put_half(out, grid.scale[lane]);
    __builtin_memcpy(out + 2, codes + lane * GROUP, GROUP);
  }
}

void encode(Q5_0, const float* weights, u8* out) {
  Spans<GROUP, -16, 15> spans(weights);
  Grid grid = {as_halves(spans.symmetric(4, 0.25f).scale)};
  u8 codes[CHUNK];
  spans.write_codes(grid, Q5_0::ZERO, codes);
  for (int lane = 0; lane < LANES; lane++, out += Q5_0::BYTES) {
    put_half(out, grid.scale[lane]);
    for (int i = 0; i < GROUP; i++) {
      u8 code = codes[lane * GROUP + i];
      out[2 + i / 8] |= code >> 4 << i % 8;
      out[6 + i % 16] |= (code & 15) << i / 16 * 4;
    }
  }
}

void encode(Q6_K, const float* weights, u8* out) {
  Spans<Q6_K::SPAN, -32, 31> parts[] = {weights, weights + CHUNK / 2};
  float8 wanted[] = {parts[0].symmetric(6, 0.25f).scale, parts[1].symmetric(6, 0.25f).scale};
  float unit = to_half(farthest(wanted[1], farthest(wanted[0])) / -128);
  put_half(out + 208, unit);
  for (int part = 0; part < 2; part++) {
    Grid best;
    for (float nudge = -1; nudge <= 1; nudge++)
      best.keep_better(
          parts[part].attempt<false>(unit * nearest(ratio(wanted[part], unit) + nudge, -128, 127)));
    float8 steps = nearest(ratio(best.scale, unit), -128, 127);
    for (int lane = 0; lane < LANES; lane++) out[192 + part * LANES + lane] = (int)steps[lane];
    u8 codes[CHUNK / 2];
    parts[part].write_codes(best, Q6_K::ZERO, codes);
    for (int i = 0; i < CHUNK / 2; i++) {
      out[part * 64 + i % 64] |= (codes[i] & 15) << i / 64 * 4;
      out[128 + part * 32 + i % 32] |= codes[i] >> 4 << i / 32 * 2;
    }
  }
}

void encode(Q4_K, const float* weights, u8* out) {
  Spans<GROUP, 0, 15, true> spans(weights);
  Grid wanted = spans.shifted(), best;
  float units[] = {to_half(farthest(wanted.scale) / 63), to_half(farthest(wanted.offset) / -63)};
  for (float wider = -1; wider <= 1; wider++)
    for (float lower = -1; lower <= 1; lower++)
      best.keep_better(
          spans.attempt<false>(units[0] * nearest(ratio(wanted.scale, units[0]) + wider, 0, 63),
                               -units[1] * nearest(ratio(wanted.offset, -units[1]) + lower, 0, 63)));
  for (int which = 0; which < 2; which++) {
    put_half(out + 2 * which, units[which]);
    float8 steps = nearest(ratio(which ? -best.offset : best.scale, units[which]), 0, 63);
    for (int i = 0; i < 4; i++) {
      int first = steps[i], second = steps[i + 4];
      out[4 + 4 * which + i] = first | second >> 4 << 6;
      out[12 + i] |= (second & 15) << 4 * which;
    }
  }
  u8 codes[CHUNK];
  spans.write_codes(best, 0, codes);
  for (int i = 0; i < CHUNK; i++) out[16 + i / 64 * 32 + i % 32] |= codes[i] << i / 32 % 2 * 4;
}

}  // namespace

// `count` weights are whole blocks of both formats. Returns whether all were finite, and `to` is written
// here.
EXPORT int quantize(const u8* source, int from, u8* target, int to, int count) {
  for (int at = 0; at < count; at += CHUNK) {
    int length = min(count - at, CHUNK);
    float8 weights[CHUNK / LANES] = {}, zeros = 0;
    with_format(from, [&]<class Format>(Format) {
      for (int i = 0; i < length; i += LANES)
        weights[i / LANES] = dequantize<Format>(FileBlock<Format>(source, (at + i) / GROUP), at + i);
    });
    for (float8 eight : weights) zeros += eight * 0;
    bool written = false;
    with_format(to, [&]<class Format>(Format format) {
      if constexpr (requires { encode(format, nullptr, nullptr); }) {
        u8 blocks[CHUNK / Format::WEIGHTS * Format::BYTES] = {};
        encode(format, (const float*)weights, blocks);
        __builtin_memcpy(target + at / Format::WEIGHTS * Format::BYTES, blocks,
                         length / Format::WEIGHTS * Format::BYTES);
        written = true;
      }
    });
    if (!written || __builtin_reduce_or(zeros != 0)) return false;
  }
  return true;
}
