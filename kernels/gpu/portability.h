// Everything that differs between RDNA3, RDNA4 and NVIDIA. Only clang builtins: there is no SDK.
#pragma once

#include "../common.h"

#define SHARED __attribute__((shared, aligned(16)))

#ifdef __HIP__

// A kernel never reads its block size, which would add hidden arguments.
#define KERNEL(threads) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void

// Only NVIDIA gets a register cap; a spill here would need scratch memory.
#define LEAN_KERNEL(threads, blocks) KERNEL(threads)

// Keeps loads above their uses, so that all are in flight before the first is waited for.
INLINE void issue_loads() { __builtin_amdgcn_sched_barrier(0); }

// For data that a pass reads once. NVIDIA lets it leave the caches first, which spares code and activations;
// the same hint has been measured to slow RDNA3 down.
template <class T>
INLINE T load_once(const T* at) {
  return *at;
}

// An NVIDIA card from Hopper on starts a kernel that calls this while the last one still runs. Until the
// call, the kernel may only prefetch.
INLINE void await_earlier_kernels() {}
INLINE void prefetch_cells(const void*, int) {}
// Each line of a kernel's arguments misses the cache when first read, which is free before that call.
INLINE void prefetch_arguments(const auto&) {}

INLINE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
INLINE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
INLINE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }
INLINE int block_z() { return __builtin_amdgcn_workgroup_id_z(); }

// Tells the compiler that all lanes hold the same value, which then needs no vector register.
// The whole wave must call it.
INLINE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }
// The same, for a value that an earlier kernel wrote.
template <class T>
INLINE T load_uniform(const T* at) {
  T value;
  __builtin_memcpy(&value, (const T __attribute__((address_space(4)))*)at, sizeof value);
  return value;
}
INLINE int wave_index() { return uniform(thread_index() / WAVE); }

// Hides where a value came from, so that nothing computed from it moves above this point.
INLINE int from_here(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

INLINE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Orders shared memory alone, so that loads from global memory stay in flight.
INLINE void sync_shared() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

template <int MASK>
INLINE u32 exchange_word(u32 word) {
  constexpr int ROW_XMASK = 0x160;
  if constexpr (MASK == 16) {
    return __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, false);
  } else {
    return __builtin_amdgcn_update_dpp(0u, word, ROW_XMASK + MASK, 15, 15, true);
  }
}

INLINE u32 ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
INLINE u32 count_in_shared(u32* counter, u32 more = 1) {
  return __hip_atomic_fetch_add(counter, more, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

// These go past the caches that a block has to itself, and order nothing. See handover.h.
INLINE u32 take_number(u32* counter) {
  return __hip_atomic_fetch_add(counter, 1u, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
INLINE void post(u32* at, u32 word) {
  __hip_atomic_store(at, word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
INLINE Words<4> peek(const Words<4>* at) {
  auto pair = [&](int i) LAMBDA {
    return __hip_atomic_load((const u64*)at + i, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  };
  return bits<Words<4>>(Vector<u64, 2>{pair(0), pair(1)});
}
INLINE void pause_wave() { __builtin_amdgcn_s_sleep(2); }

// Each nibble of SELECT picks a byte of the result: 0 to 3 from `low`, 4 to 7 from `high`.
template <u32 SELECT>
INLINE u32 pick_bytes(u32 low, u32 high) {
  constexpr u32 SPREAD =
      (SELECT & 0xf) | (SELECT & 0xf0) << 4 | (SELECT & 0xf00) << 8 | (SELECT & 0xf000) << 12;
  return __builtin_amdgcn_perm(high, low, SPREAD);
}

// The same for four selectors that are known only at run time, in the low bits of a word.
constexpr int SELECTOR_BITS = 8;
INLINE u32 select_bytes(u32 low, u32 high, u32 selectors) {
  return __builtin_amdgcn_perm(high, low, selectors);
}

// The bytes of `table` that a word's nibbles pick, each under a byte of `tops`, in pairs. The low nibbles
// come first.
INLINE Words<4> look_up(u32 word, Words<4> table, u32 tops) {
  Words<4> pairs;
  UNROLL for (int high = 0; high < 2; high++) {
    u32 within = word >> 4 * high & 0x07070707, halves = (word >> (4 * high + 1) & 0x04040404) | 0x03020100;
    u32 found = __builtin_amdgcn_perm(__builtin_amdgcn_perm(table.w, table.z, within),
                                      __builtin_amdgcn_perm(table.y, table.x, within), halves);
    pairs[2 * high] = pick_bytes<0x4140>(found, tops), pairs[2 * high + 1] = pick_bytes<0x4342>(found, tops);
  }
  return pairs;
}

// The compiler must not look into the word, or it would redo the word's arithmetic for each byte taken.
INLINE float byte_as_float(u32 word, u32 byte) {
  [[clang::noconvergent]] { asm("" : "+v"(word)); }
  return word >> byte * 8 & 255;
}

INLINE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
INLINE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
INLINE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
INLINE float inverse_root(float x) { return __builtin_amdgcn_rsqf(x); }

#else

#define KERNEL(threads) extern "C" __attribute__((global, launch_bounds(threads))) void

// Uses few enough registers for a processor to hold this many blocks.
#define LEAN_KERNEL(threads, blocks) extern "C" __attribute__((global, launch_bounds(threads, blocks))) void

constexpr u32 ALL_LANES = ~0u;

INLINE void issue_loads() { __nvvm_bar_warp_sync(ALL_LANES); }

// Without `noconvergent`, two loads of one address would not be merged.
template <class T>
INLINE T load_once(const T* at) {
  if constexpr (sizeof(T) == 16) {
    u32 x, y, z, w;
    [[clang::noconvergent]] {
      asm("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(at));
    }
    return bits<T>(Words<4>{x, y, z, w});
  } else if constexpr (sizeof(T) == 8) {
    u32 x, y;
    [[clang::noconvergent]] { asm("ld.global.cs.v2.u32 {%0,%1}, [%2];" : "=r"(x), "=r"(y) : "l"(at)); }
    return bits<T>(Words<2>{x, y});
  } else if constexpr (sizeof(T) < 4) {
    return *at;
  } else {
    u32 word;
    [[clang::noconvergent]] { asm("ld.global.cs.u32 %0, [%1];" : "=r"(word) : "l"(at)); }
    return bits<T>(word);
  }
}

// One PTX serves every card. backends/cuda.py uncomments these instructions for the cards that have them.
INLINE void await_earlier_kernels() {
  asm volatile("//sm_90 griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}
INLINE void prefetch_cells(const void* first, int count) {
  asm volatile("//sm_90 cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(16 * count));
}
INLINE void prefetch_arguments(const auto& arguments) {
  constexpr int WORDS = sizeof(arguments) / sizeof(u32), LINE_WORDS = 16;
  auto* words = (const u32*)&arguments;
  u32 mixed = words[WORDS - 1];
  UNROLL for (int i = 0; i < WORDS; i += LINE_WORDS)
    mixed ^= words[i];
  // A use that the assembler cannot drop, and that does no harm.
  if (mixed == 0x9e3779b9) asm volatile("nanosleep.u32 0;");
}

INLINE int thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
INLINE int block_x() { return __nvvm_read_ptx_sreg_ctaid_x(); }
INLINE int block_y() { return __nvvm_read_ptx_sreg_ctaid_y(); }
INLINE int block_z() { return __nvvm_read_ptx_sreg_ctaid_z(); }
INLINE int wave_index() { return thread_index() / WAVE; }
INLINE int uniform(int value) { return __nvvm_shfl_sync_idx_i32(ALL_LANES, value, 0, WAVE - 1); }
INLINE auto load_uniform(const auto* at) { return *at; }
INLINE int from_here(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
INLINE void sync_block() { __syncthreads(); }
INLINE void sync_shared() { __syncthreads(); }

template <int MASK>
INLINE u32 exchange_word(u32 word) {
  return __nvvm_shfl_sync_bfly_i32(ALL_LANES, word, MASK, WAVE - 1);
}

INLINE u32 ballot(bool vote) { return __nvvm_vote_ballot_sync(ALL_LANES, vote); }
INLINE u32 count_in_shared(u32* counter, u32 more = 1) { return __nvvm_atom_add_gen_i((int*)counter, more); }

INLINE u32 take_number(u32* counter) { return __nvvm_atom_add_gen_i((int*)counter, 1); }
INLINE void post(u32* at, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(at), "r"(word));
}
INLINE Words<4> peek(const Words<4>* at) {
  u32 x, y, z, w;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
               : "l"(at));
  return {x, y, z, w};
}
INLINE void pause_wave() { asm volatile("nanosleep.u32 100;"); }

template <u32 SELECT>
INLINE u32 pick_bytes(u32 low, u32 high) {
  return __nvvm_prmt(low, high, SELECT);
}

constexpr int SELECTOR_BITS = 4;
INLINE u32 select_bytes(u32 low, u32 high, u32 selectors) { return __nvvm_prmt(low, high, selectors); }

INLINE Words<4> look_up(u32 word, Words<4> table, u32 tops) {
  Words<4> pairs;
  u32 within = word & 0x77777777, halves = (word >> 1 & 0x44444444) | 0x32103210;
  UNROLL for (int i = 0; i < 2; i++, within >>= 16, halves >>= 16) {
    u32 found =
        __nvvm_prmt(__nvvm_prmt(table.x, table.y, within), __nvvm_prmt(table.z, table.w, within), halves);
    pairs[i] = pick_bytes<0x4240>(found, tops), pairs[2 + i] = pick_bytes<0x4341>(found, tops);
  }
  return pairs;
}

INLINE float byte_as_float(u32 word, u32 byte) {
  constexpr float UNITS = 1 << 23;  // from here on, a float's last bit is worth 1
  [[clang::noconvergent]] { asm("" : "+r"(word)); }
  return bits<float>(__nvvm_prmt(word, bits<u32>(UNITS), 0x7650 | byte)) - UNITS;
}

INLINE float fast_exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
INLINE float fast_log2(float x) { return __nvvm_lg2_approx_ftz_f(x); }
INLINE float reciprocal(float x) { return __nvvm_rcp_approx_ftz_f(x); }
INLINE float inverse_root(float x) { return __nvvm_rsqrt_approx_ftz_f(x); }

#endif

INLINE int lane_index() { return thread_index() & (WAVE - 1); }

// The value held by lane (this lane xor MASK).
template <int MASK, class T>
INLINE T exchange(T value) {
  return bits<T>(exchange_word<MASK>(bits<u32>(value)));
}

// The largest of the wave's words, in every lane.
INLINE u32 wave_largest(u32 word) {
#ifdef __HIP__
  word = max(word, exchange<1>(word));
  word = max(word, exchange<2>(word));
  word = max(word, exchange<4>(word));
  word = max(word, exchange<8>(word));
  return max(word, exchange<16>(word));
#else
  return __nvvm_redux_sync_umax(word, ALL_LANES);
#endif
}

// The matrix step: a wave multiplies TILE outputs by 8 or 16 rows over one GROUP of inputs, in half precision
// with float sums. The group is four pieces of eight inputs. A lane holds LANE_PIECES pieces of each of
// LANE_OUTPUTS weight rows and of LANE_ROWS<ROWS> input rows, and ROWS / 2 of the sums.
//
// Of the weights, a lane loads and widens two pieces, its shares. `share_of` numbers them through the wave,
// and `from_shares` gives the lane what it must hold.
//
// Of 16 rows' sums, a lane has OUTPUT_SUMS for each of its outputs, which `sum_of` numbers. `across_rows`
// combines the lanes that share an output. The sums of two steps can be a later step's weights without
// leaving their lanes: input i of a piece is then their row `summed_row`.

constexpr int PIECE = 8, GROUP_PIECES = GROUP / PIECE, SHARES = 2;

#ifdef __HIP__

constexpr int LANE_OUTPUTS = 1;
template <int ROWS>
constexpr int LANE_ROWS = 1;

INLINE int lane_output(int lane) { return lane % TILE; }
INLINE int share_piece(int lane, int share) { return 2 * share + lane / TILE; }
INLINE int share_of(int output, int piece) { return (piece % 2 * TILE + output) * SHARES + piece / 2; }
INLINE int sum_output(int) { return lane_index() % TILE; }
INLINE int sum_row_offset(int i) { return 2 * i; }
INLINE int sum_row(int i) { return sum_row_offset(i) + lane_index() / TILE; }
INLINE int sum_of(int, int index) { return index; }
INLINE int summed_row(int piece, int i) { return piece / 2 * TILE + 2 * i + piece % 2; }
INLINE float across_rows(float x, auto combine) { return combine(x, exchange<TILE>(x)); }

#ifdef __GFX12__
constexpr int LANE_PIECES = 2;
INLINE int lane_piece(int lane, int i) { return 2 * i + lane / TILE; }
// Rows enter shuffled so that they leave as on RDNA3, with rows 0 to 7 in the first four sums.
INLINE int lane_row(int) { return lane_index() % 8 * 2 + lane_index() % TILE / 8; }
#else
constexpr int LANE_PIECES = 4;
INLINE int lane_piece(int, int i) { return i; }
INLINE int lane_row(int) { return lane_index() % TILE; }
#endif

#else

constexpr int LANE_OUTPUTS = 2, LANE_PIECES = 1;
template <int ROWS>
constexpr int LANE_ROWS = ROWS / 8;

INLINE int lane_output(int lane) { return lane / 4 * 2; }
INLINE int lane_piece(int lane, int) { return lane % 4; }
INLINE int share_piece(int lane, int) { return lane % 4; }
INLINE int share_of(int output, int piece) { return (output / 2 * 4 + piece) * SHARES + output % 2; }
INLINE int lane_row(int i) { return 8 * i + lane_index() / 4; }
INLINE int sum_output(int i) { return lane_output(lane_index()) + i / 2 % 2; }
INLINE int sum_row_offset(int i) { return i / 4 * 8 + i % 2; }
INLINE int sum_row(int i) { return sum_row_offset(i) + lane_index() % 4 * 2; }
INLINE int sum_of(int output, int index) { return index / 2 * 4 + output * 2 + index % 2; }
INLINE int summed_row(int piece, int i) { return i / 2 * 8 + piece * 2 + i % 2; }
INLINE float across_rows(float x, auto combine) {
  x = combine(x, exchange<1>(x));
  return combine(x, exchange<2>(x));
}

#endif

constexpr int OUTPUT_SUMS = TILE * TILE / WAVE / LANE_OUTPUTS;

struct WeightFragment {
  half8 at[LANE_OUTPUTS][LANE_PIECES];
};

INLINE WeightFragment from_shares(const half8 (&shares)[SHARES]) {
  WeightFragment w;
  UNROLL for (int s = 0; s < SHARES; s++) {
#if defined(__HIP__) && !defined(__GFX12__)
    // RDNA3 wants the same weights in both halves of a wave. A swizzle copies them without the vector unit.
    constexpr int FROM_LOW_HALF = TILE - 1, FROM_HIGH_HALF = FROM_LOW_HALF | TILE << 5;
    Words<4> own = bits<Words<4>>(shares[s]), low, high;
    UNROLL for (int i = 0; i < 4; i++) {
      low[i] = __builtin_amdgcn_ds_swizzle(own[i], FROM_LOW_HALF);
      high[i] = __builtin_amdgcn_ds_swizzle(own[i], FROM_HIGH_HALF);
    }
    w.at[0][2 * s] = bits<half8>(low), w.at[0][2 * s + 1] = bits<half8>(high);
#else
    w.at[s % LANE_OUTPUTS][s / LANE_OUTPUTS] = shares[s];
#endif
  }
  return w;
}

INLINE WeightFragment from_sums(const float8 (&sums)[2]) {
  half8 shares[SHARES];
  UNROLL for (int i = 0; i < SHARES * PIECE; i++) {
    int index = i % (2 * OUTPUT_SUMS);
    shares[i / PIECE][i % PIECE] =
        sums[index / OUTPUT_SUMS][sum_of(i / (2 * OUTPUT_SUMS), index % OUTPUT_SUMS)];
  }
  return from_shares(shares);
}

template <int ROWS>
struct InputFragment {
  half8 at[LANE_ROWS<ROWS>][LANE_PIECES];
};

// Keeps later loads below the steps that made these sums. RDNA's compiler would ask for them all, and spill.
INLINE void hold_back_loads(float8& sums) {
#ifdef __HIP__
  asm volatile("" : "+v"(sums)::"memory");
  issue_loads();
#endif
}

// Which of a group's inputs is number `i` of its half `k`.
INLINE int half_column(int k, int i) {
  return LANE_PIECES == 1 ? i / 4 * PIECE + 4 * k + i % 4 : k * TILE + i;
}

// Half a matrix step: the weights' half `k` with the inputs' half `x_k`.
template <int ROWS>
INLINE void half_step(float8& sums, const WeightFragment& w, int k, const InputFragment<ROWS>& x, int x_k) {
#if defined(__GFX12__)
  sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x.at[0][x_k], w.at[0][k], sums);
#elif defined(__HIP__)
  auto joined = [](const half8* pieces) LAMBDA {
    return __builtin_shufflevector(pieces[0], pieces[1], 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14,
                                   15);
  };
  sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(joined(x.at[0] + 2 * x_k), joined(w.at[0] + 2 * k), sums);
#else
  Words<4> even = bits<Words<4>>(w.at[0][0]), odd = bits<Words<4>>(w.at[1][0]);
  UNROLL for (int i = 0; i < ROWS / 8; i++) {
    Words<4> input = bits<Words<4>>(x.at[i][0]);
    float s[4] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
        : "r"(even[2 * k]), "r"(odd[2 * k]), "r"(even[2 * k + 1]), "r"(odd[2 * k + 1]), "r"(input[2 * x_k]),
          "r"(input[2 * x_k + 1]));
    UNROLL for (int j = 0; j < 4; j++)
      sums[4 * i + j] = s[j];
  }
#endif
}

template <int ROWS>
INLINE void matrix_step(float8& sums, const WeightFragment& w, const InputFragment<ROWS>& x) {
  UNROLL for (int k = 0; k < 2; k++)
    half_step(sums, w, k, x, k);
}
