// Windows's list of graphics cards, with this process's budgets on each. A vendor's runtime counts only its
// own use.
#ifdef _WIN32
#define NOMINMAX
#include <dxgi1_4.h>
#undef INFINITE
#endif

#include "../common.h"

// As in system/graphics.py.
struct Adapter {
  u64 vendor, luid, dedicated, shared, own_left, host_left;
};

#ifdef _WIN32
static u64 left_of(IDXGIAdapter1* adapter, DXGI_MEMORY_SEGMENT_GROUP group) {
  IDXGIAdapter3* newer;
  DXGI_QUERY_VIDEO_MEMORY_INFO memory;
  if (FAILED(adapter->QueryInterface(__uuidof(IDXGIAdapter3), (void**)&newer))) return ~0ull;
  bool known = SUCCEEDED(newer->QueryVideoMemoryInfo(0, group, &memory));
  newer->Release();
  return known ? memory.Budget - min<u64>(memory.CurrentUsage, memory.Budget) : ~0ull;
}

EXPORT int list_adapters(Adapter* found, int most) {
  // It is never freed, and loading it again only counts.
  HMODULE library = LoadLibraryExW(L"dxgi.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
  auto create = (decltype(&CreateDXGIFactory1))(library ? (void*)GetProcAddress(library, "CreateDXGIFactory1")
                                                        : nullptr);
  IDXGIFactory1* factory;
  if (!create || FAILED(create(__uuidof(IDXGIFactory1), (void**)&factory))) return 0;
  int count = 0;
  for (IDXGIAdapter1* adapter; count < most && SUCCEEDED(factory->EnumAdapters1(count, &adapter)); count++) {
    DXGI_ADAPTER_DESC1 card = {};
    adapter->GetDesc1(&card);
    found[count] = {card.VendorId,
                    __builtin_bit_cast(u64, card.AdapterLuid),
                    card.DedicatedVideoMemory,
                    card.SharedSystemMemory,
                    left_of(adapter, DXGI_MEMORY_SEGMENT_GROUP_LOCAL),
                    left_of(adapter, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL)};
    adapter->Release();
  }
  factory->Release();
  return count;
}
#else
EXPORT int list_adapters(Adapter*, int) { return 0; }
#endif
