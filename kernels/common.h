// Types and index arithmetic that the CPU and GPU kernels share.
#pragma once

#include "arguments.h"

#if defined(__HIP__) || defined(__CUDA__)
#define INLINE __attribute__((device, always_inline)) inline
#define TABLE __attribute__((device)) static  // NVIDIA would read a constant one lane by lane
#else
#define INLINE __attribute__((always_inline)) inline
#define TABLE inline constexpr
#ifdef _WIN32
#define EXPORT extern "C" __attribute__((dllexport))
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif
#endif
#define UNROLL _Pragma("unroll")
#define LAMBDA __attribute__((always_inline))

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
using half8 = Vector<half, 8>;
using float4 = Vector<float, 4>;
using float8 = Vector<float, 8>;
template <int N>
using Words = Vector<u32, N>;

constexpr float HALF_MAX = 65504.0f, FLOAT_MAX = __FLT_MAX__;
constexpr float INFINITE = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");
constexpr float SUPPRESSED_LOGIT = -1e9f;  // finite, so that differences of logits are numbers
constexpr float L2_NORM_EPS = 1e-6f;
constexpr float PLE_GATE_FLOOR = 1e-6f;
constexpr float SMALLEST_STATE = 1e-30f;  // an 8-bit DeltaNet column below this is zero

template <class To, class From>
INLINE To bits(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
INLINE T min(T a, T b) {
  return __builtin_elementwise_min(a, b);
}

template <class T>
INLINE T max(T a, T b) {
  return __builtin_elementwise_max(a, b);
}

INLINE int divide_up(int count, int step) { return (count + step - 1) / step; }

// The nearest half, or a NaN if none is near. That reaches the logits and is reported; an infinity could be
// lost on the way, in a sigmoid or a softmax.
INLINE half to_half(float x) { return __builtin_fabsf(x) > HALF_MAX ? NOT_A_NUMBER : x; }

// SiLU, or GELU by its tanh formula.
INLINE float gate_activation(float x, bool gelu, auto sigmoid) {
  return x * sigmoid(gelu ? x * (1.59576912f + 0.0713548163f * x * x) : x);
}

// Unsigned order equals float order, with the zeros equal and NaN on top.
INLINE u32 order_key(float x) {
  u32 word = bits<u32>(x + 0.0f);
  return x != x ? ~0u : word >> 31 ? ~word : word | 1u << 31;
}

INLINE float from_order_key(u32 key) { return bits<float>(key >> 31 ? key & ~(1u << 31) : ~key); }

INLINE bool is_prefill(RowCount rows) { return rows.tokens; }
INLINE int count_of(RowCount rows) { return is_prefill(rows) ? rows.per_token * *rows.tokens : rows.fixed; }

INLINE Span span_of(const RowTable& table, int row) { return table.spans[is_prefill(table.rows) ? 0 : row]; }
INLINE int position_of(const Span& span, int row) { return span.position + row - span.first_row; }
INLINE int end_row(const Span& span) { return span.first_row + span.rows; }

// A GPU's compiler must be told that an address from a table is in global memory.
template <class T>
INLINE T* at_address(i64 address) {
#if defined(__HIP__) || defined(__CUDA__)
  return (T*)(T __attribute__((address_space(1)))*)address;
#else
  return (T*)address;
#endif
}

// One sequence's part of a Ring.
struct RingView {
  const float* rows;
  float* ring;
  int first, stride, width, mask;

  INLINE RingView(const Ring& r, const Span& span)
      : rows(r.rows + span.first_row * r.stride),
        ring(at_address<float>(span.state + r.offset)),
        first(span.position),
        stride(r.stride),
        width(r.width),
        mask(r.slots - 1) {}

  INLINE float* slot(int position) const { return ring + (i64)(position & mask) * width; }

  // Before position 0 the row exists but holds nothing.
  INLINE const float* row(int position) const {
    return position >= first ? rows + (i64)(position - first) * stride : slot(position);
  }
};

static_assert(TAP_SLOTS >= 2 * DECODE_ROWS && !(TAP_SLOTS & (TAP_SLOTS - 1)));

// False if a later row of the pass takes this row's slot.
INLINE bool keeps_tap(const Tap& a, int row) { return row + TAP_SLOTS >= end_row(span_of(a.table, row)); }

INLINE float* tap_slot(const Tap& a, int row) {
  Span span = span_of(a.table, row);
  return at_address<float>(span.taps) +
         (i64)(a.index * TAP_SLOTS + position_of(span, row) % TAP_SLOTS) * a.width;
}

// One of the tapped hidden states that a drafter's row takes.
INLINE const float* source_of(const RowTable& table, int row, int tap, int width) {
  Span span = span_of(table, row);
  i64 source_row = (span.source_row + row - span.first_row) & span.source_mask;
  return at_address<const float>(span.source) + (tap * span.source_rows + source_row) * width;
}

INLINE void adjust_logit(const Select& a, int row, int token) {
  i64 at = (i64)row * a.vocabulary + token;
  if (a.bias) a.logits[at] += a.bias[at];
  if (a.masks && !(a.masks[row * divide_up(a.vocabulary, 32) + (u32)token / 32] >> (u32)token % 32 & 1))
    a.logits[at] = -INFINITE;
}

INLINE int label_of(const Select& a, int row, int index) {
  return a.labels ? a.labels[row * a.vocabulary + index] : index;
}

// The row of the weights for a Rescore's logit `at`, counted through all its rows.
INLINE int rescored_id(const Rescore& a, u32 at) {
  return a.tokens[a.entries[at / a.run] * a.run + at % a.run];
}

INLINE bool has_shared(const Experts& a) { return a.down[1].outputs; }

// The tokens that a row is penalised for.
struct PenaltyWindow {
  int begin, end;

  INLINE PenaltyWindow(const Span& span, int row) {
    end = span.history_end + row - span.first_row;
    begin = max(span.history_start, end - span.penalty_window);
  }
};

// The same roundings as sampling.py.
INLINE float penalized(const auto& penalties, float logit, int count) {
  logit = logit > 0 ? logit / penalties.repeat : logit * penalties.repeat;
  return logit - (count * penalties.frequency + penalties.presence);
}

// How often tokens[at] occurs in [begin, end), or 0 if `at` is not its first place.
INLINE int count_from_first(const int* tokens, int begin, int end, int at) {
  int count = 0, earlier = 0;
  for (int i = begin; i < end; i++) {
    count += tokens[i] == tokens[at];
    earlier |= tokens[i] == tokens[at] && i < at;
  }
  return earlier ? 0 : count;
}
