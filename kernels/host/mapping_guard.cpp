// Reading a mapped file past its end kills the process with SIGBUS. In a guarded range it gives zeros
// instead, so that the pass ends and the caller can say what happened.
#include "../common.h"

#ifdef _WIN32
// Windows lets nobody cut a mapped file short.
EXPORT int guard_mapping(u64, u64) { return -1; }
EXPORT int mapping_faulted(int) { return false; }
EXPORT void release_mapping(int) {}
#else
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

constexpr int MOST_RANGES = 1024;

struct Range {
  u64 start, end;
  bool faulted;
};

volatile Range ranges[MOST_RANGES];
struct sigaction earlier;
u64 page_bytes;

void on_bus_error(int number, siginfo_t* fault, void*) {
  u64 at = (u64)fault->si_addr, page = at / page_bytes * page_bytes, end = 0;
  for (volatile Range& range : ranges) {
    if (at < range.start || at >= range.end) continue;
    range.faulted = true;
    end = range.end;
  }
  int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  if (end && mmap((void*)page, end - page, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
  sigaction(number, &earlier, nullptr);
  raise(number);
}

}  // namespace

// Returns the range's slot, or -1 if there is none left. Two calls must not run at once.
EXPORT int guard_mapping(u64 start, u64 end) {
  if (!page_bytes) {
    page_bytes = sysconf(_SC_PAGESIZE);
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier);
  }
  for (int slot = 0; slot < MOST_RANGES; slot++) {
    if (ranges[slot].end) continue;
    ranges[slot].faulted = false;
    ranges[slot].start = start;
    ranges[slot].end = end;
    return slot;
  }
  return -1;
}

EXPORT int mapping_faulted(int slot) { return slot >= 0 && ranges[slot].faulted; }

EXPORT void release_mapping(int slot) {
  if (slot >= 0) ranges[slot].end = 0;
}
#endif
