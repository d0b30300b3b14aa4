// Every allocation that a kernel or a copy may touch, in one address space for all devices.
#pragma once

#include "base.h"

enum class Memory {
  device,      // At an address that the host cannot read.
  pinned,      // The rest are at their host address, as under unified addressing.
  managed,
  registered,  // The caller's own bytes.
};

struct Allocation {
  u64 address, size;
  u8* bytes;
  Memory memory;
  int device;
};

// Generic addresses of shared and local memory lie in these windows, and device memory above both.
constexpr u64 WINDOW_SIZE = u64(1) << 32;
constexpr u64 SHARED_WINDOW = u64(1) << 56;
constexpr u64 LOCAL_WINDOW = SHARED_WINDOW + WINDOW_SIZE;

const Allocation& allocate(Memory memory, u64 size, int device);
void register_memory(void* bytes, u64 size, int device);
void release(u64 address);

// The allocation that holds this address, or null.
const Allocation* allocation_at(u64 address);

// The same, but a fault unless it holds all these bytes.
const Allocation& allocation_holding(u64 address, u64 size);

inline u8* bytes_at(u64 address, u64 size) {
  const Allocation& allocation = allocation_holding(address, size);
  return allocation.bytes + (address - allocation.address);
}
