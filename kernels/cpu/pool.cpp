// The pool's threads, and the library's entry points.
#include "pool.h"

#include <sched.h>
#include <stdlib.h>
#ifdef _WIN32
#include <malloc.h>
#endif

inline void* operator new(size_t, void* place) { return place; }

namespace {

// Spinning bridges the gaps between ops and yielding those between plans. Then a worker sleeps.
constexpr int SPINS = 400, YIELDS = 4000;

#ifdef _WIN32
void* allocate(size_t bytes, size_t alignment) { return _aligned_malloc(bytes, alignment); }
void release(void* start) { _aligned_free(start); }
#else
void* allocate(size_t bytes, size_t alignment) {
  void* start;
  return posix_memalign(&start, alignment, bytes) ? nullptr : start;
}
void release(void* start) { free(start); }
#endif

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
  for (auto& area : areas_) release(area.start);
}

bool Pool::run(const Step* steps, int count) {
  if (setjmp(out_of_memory_)) return false;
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
    release(area.start);
    area = {allocate(bytes, CACHE_LINE)};
    if (!area.start) longjmp(out_of_memory_, 1);
    area.bytes = bytes;
  }
  return area.start;
}

EXPORT Pool* pool_open(int threads) {
  void* place = allocate(sizeof(Pool), alignof(Pool));
  return place ? new (place) Pool(threads) : nullptr;
}

EXPORT void pool_close(Pool* pool) {
  pool->~Pool();
  release(pool);
}

EXPORT bool pool_run(Pool* pool, const Pool::Step* steps, int count) { return pool->run(steps, count); }
