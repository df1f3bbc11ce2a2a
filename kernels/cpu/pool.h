// A persistent thread pool. The calling thread runs each op and shares out its loops.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <stddef.h>

#include "../common.h"

// Python finds an op as "op_" and its name.
#define OP(name, Arguments) EXPORT void op_##name(Pool& pool, const Arguments& a)

class Pool {
 public:
  static constexpr int MAX_THREADS = 512;

  // A step of a plan: an op and its argument struct.
  struct Step {
    void (*op)(Pool&, const void*);
    const void* arguments;
  };

  explicit Pool(int threads);
  ~Pool();

  // False if memory ran out.
  bool run(const Step* steps, int count);

  int threads() const { return worker_count_ + 1; }

  // Calls body(i) for every i below `count`, on whichever threads are free, and waits for all of them.
  // No result may depend on which thread took which i.
  template <class Body>
  void each(int count, const Body& body) {
    if (count == 1) return body(0);
    share(count, [](const void* closure, int i) { (*(const Body*)closure)(i); }, &body);
  }

  // Uninitialised memory that lasts until the op returns. Only for the calling thread.
  template <class T>
  T* scratch(i64 count) {
    return (T*)next_scratch(count * sizeof(T));
  }

 private:
  static constexpr int SCRATCH_AREAS = 16, CACHE_LINE = 64;

  void share(int count, void (*call)(const void*, int), const void* closure);
  bool take_one();
  void work();
  void* next_scratch(size_t bytes);

  alignas(CACHE_LINE) int unclaimed_ = 0;
  int count_ = 0;
  void (*call_)(const void*, int) = nullptr;
  const void* closure_ = nullptr;
  alignas(CACHE_LINE) int finished_ = 0;
  alignas(CACHE_LINE) int sleepers_ = 0;
  bool closing_ = false;
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake_ = PTHREAD_COND_INITIALIZER;
  pthread_t workers_[MAX_THREADS];
  int worker_count_ = 0;

  struct {
    void* start = nullptr;
    size_t bytes = 0;
  } areas_[SCRATCH_AREAS];
  int areas_used_ = 0;
  jmp_buf out_of_memory_;
};
