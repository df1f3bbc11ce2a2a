// Reads rows of a table from its file, for every back end.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>
#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#undef INFINITE
#endif

#include "../common.h"

namespace {

constexpr i64 DISK_READ_NANOSECONDS = 40000;  // a read from the file cache is far quicker
constexpr int ROWS_FOR_A_THREAD = 512, MOST_THREADS = 8;

i64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

#ifdef _WIN32
// The file is overlapped, so that threads need not take turns.
bool read_whole(int file, u8* target, int bytes, u64 offset) {
  OVERLAPPED place = {};
  place.Offset = offset, place.OffsetHigh = offset >> 32;
  if (!(place.hEvent = CreateEventW(nullptr, true, false, nullptr))) return false;
  DWORD got = 0;
  if (ReadFile(LongToHandle(file), target, bytes, nullptr, &place) || GetLastError() == ERROR_IO_PENDING)
    GetOverlappedResult(LongToHandle(file), &place, &got, true);
  CloseHandle(place.hEvent);
  return got == (DWORD)bytes;
}
#else
bool read_whole(int file, u8* target, int bytes, u64 offset) {
  i64 got;
  do got = pread(file, target, bytes, offset);
  while (got < 0 && errno == EINTR);
  return got == bytes;
}
#endif

struct Share {
  const TableRead* a;
  int begin, end;
  bool complete = false, threaded = false;
  pthread_t thread;

  i64 offset(int i) const { return a->start + a->rows[i] * a->row_bytes; }

  // Lets the disk fetch them in parallel.
  void announce(int first) const {
#ifdef POSIX_FADV_WILLNEED
    for (int i = first; i < end; i++) posix_fadvise(a->file, offset(i), a->row_bytes, POSIX_FADV_WILLNEED);
#endif
  }

  // Rows are announced only once one has proved to be on disk, which spares cached ones the cost.
  void read() {
    bool announced = false;
    i64 before = nanoseconds();
    for (int i = begin; i < end; i++) {
      if (!read_whole(a->file, a->target + (i64)i * a->row_bytes, a->row_bytes, offset(i))) return;
      if (announced) continue;
      i64 now = nanoseconds();
      if ((announced = now - before > DISK_READ_NANOSECONDS)) announce(i + 1);
      before = now;
    }
    complete = true;
  }
};

}  // namespace

// Returns whether every row was read.
EXPORT int read_rows(const TableRead& a) {
  Share shares[MOST_THREADS];
  int count = min(max(a.count / ROWS_FOR_A_THREAD, 1), MOST_THREADS), step = divide_up(a.count, count);
  for (int i = count - 1; i >= 0; i--) {
    Share& share = shares[i] = {&a, i * step, min((i + 1) * step, a.count)};
    auto read = [](void* share) -> void* { return ((Share*)share)->read(), nullptr; };
    share.threaded = i && !pthread_create(&share.thread, nullptr, read, &share);
    if (!share.threaded) share.read();
  }
  bool complete = true;
  for (int i = 0; i < count; i++) {
    if (shares[i].threaded) pthread_join(shares[i].thread, nullptr);
    complete &= shares[i].complete;
  }
  return complete;
}
