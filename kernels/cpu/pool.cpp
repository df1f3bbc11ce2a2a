// The pool's threads, and the library's entry points.
#include "pool.h"

#include <sched.h>
#include <stdlib.h>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

inline void* operator new(size_t, void* place) { return place; }

namespace {

// Spinning bridges the gaps between ops and yielding those between plans. Then a worker sleeps.
constexpr int SPINS = 400, YIELDS = 4000;

template <class T>
T load(const T& shared) {
  return __atomic_load_n(&shared, __ATOMIC_SEQ_CST);
}

void wait_briefly(int attempts) {
  if (attempts >= SPINS) {
    sched_yield();
  } else {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __builtin_arm_yield();
#endif
  }
}

}  // namespace

Pool::Pool(int threads) {
  auto start = [](void* pool) -> void* { return ((Pool*)pool)->work(), nullptr; };
  while (worker_count_ < min(threads, MAX_THREADS) - 1 &&
         !pthread_create(&workers_[worker_count_], nullptr, start, this)) {
    worker_count_++;
  }
}

Pool::~Pool() {
  pthread_mutex_lock(&mutex_);
  __atomic_store_n(&closing_, true, __ATOMIC_SEQ_CST);
  pthread_cond_broadcast(&wake_);
  pthread_mutex_unlock(&mutex_);
  for (int i = 0; i < worker_count_; i++) pthread_join(workers_[i], nullptr);
  for (auto& area : areas_) free(area.start);
}

bool Pool::run(const Step* steps, int count) {
  if (_setjmp(out_of_memory_)) return false;
  for (int i = 0; i < count; i++) {
    areas_used_ = 0;
    steps[i].op(*this, steps[i].arguments);
  }
  return true;
}

// The caller waits for items, not for threads, so a worker that has lost its core delays nothing.
void Pool::share(int count, void (*call)(const void*, int), const void* closure) {
  count_ = count;
  call_ = call;
  closure_ = closure;
  __atomic_store_n(&finished_, 0, __ATOMIC_RELAXED);
  __atomic_store_n(&unclaimed_, count, __ATOMIC_SEQ_CST);
  if (load(sleepers_)) {
    pthread_mutex_lock(&mutex_);
    pthread_cond_broadcast(&wake_);
    pthread_mutex_unlock(&mutex_);
  }
  while (take_one()) {
  }
  for (int attempts = 0; load(finished_) < count; attempts = min(attempts + 1, SPINS)) wait_briefly(attempts);
}

// The loop's fields are read only after a claim, which keeps that loop from ending.
bool Pool::take_one() {
  for (int left = load(unclaimed_); left > 0;) {
    if (__atomic_compare_exchange_n(&unclaimed_, &left, left - 1, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      call_(closure_, count_ - left);
      __atomic_fetch_add(&finished_, 1, __ATOMIC_RELEASE);
      return true;
    }
  }
  return false;
}

void Pool::work() {
  for (int attempts = 0; !load(closing_); attempts++) {
    if (take_one()) {
      attempts = 0;
    } else if (attempts < SPINS + YIELDS) {
      wait_briefly(attempts);
    } else {
      pthread_mutex_lock(&mutex_);
      __atomic_fetch_add(&sleepers_, 1, __ATOMIC_SEQ_CST);
      if (!load(unclaimed_) && !load(closing_)) pthread_cond_wait(&wake_, &mutex_);
      __atomic_fetch_sub(&sleepers_, 1, __ATOMIC_SEQ_CST);
      pthread_mutex_unlock(&mutex_);
      attempts = 0;
    }
  }
}

void* Pool::next_scratch(size_t bytes) {
  auto& area = areas_[areas_used_++];
  if (area.bytes < bytes) {
    free(area.start);
    area = {};
    if (posix_memalign(&area.start, CACHE_LINE, bytes)) _longjmp(out_of_memory_, 1);
    area.bytes = bytes;
  }
  return area.start;
}

EXPORT Pool* pool_open(int threads) {
  void* place;
  return posix_memalign(&place, alignof(Pool), sizeof(Pool)) ? nullptr : new (place) Pool(threads);
}

EXPORT void pool_close(Pool* pool) {
  pool->~Pool();
  free(pool);
}

EXPORT bool pool_run(Pool* pool, const Pool::Step* steps, int count) { return pool->run(steps, count); }

// The builds of this library that the processor can run, best first. Asked of the portable one.
EXPORT const char* runnable_builds() {
#ifdef __x86_64__
  constexpr u32 BASIC = bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE, AVX2 = bit_AVX2 | bit_BMI | bit_BMI2;
  constexpr u32 AVX512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL;
  constexpr u32 YMM_STATE = 0x06, ZMM_STATE = 0xe6;
  auto has = [](u32 word, u32 flags) { return (word & flags) == flags; };
  u32 a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, BASIC)) return "portable";
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(saved, YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, AVX2)) return "portable";
  bool vnni = has(saved, ZMM_STATE) && has(b, AVX512) && has(c, bit_AVX512VNNI);
  return vnni ? "avx512vnni avx2 portable" : "avx2 portable";
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "neon portable" : "portable";
#else
  return "neon portable";  // every Apple processor has the dot product
#endif
}
