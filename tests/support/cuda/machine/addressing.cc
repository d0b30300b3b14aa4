// From a warp's addresses to the bytes that they stand for, with every check on the way.
#include "machine/warp.h"

namespace {

alignas(16) u8 spare_bytes[16];

u8* within(u8* bytes, u32 capacity, u64 address, u32 size, const char* space) {
  if (address >= capacity || size > capacity - address) {
    fail(ILLEGAL_ADDRESS, "out of bounds: %u bytes at offset %ld of %u bytes of %s", size, address, capacity, space);
  }
  return bytes + address;
}

}  // namespace

u8* Warp::locate_global(u64 address, u32 size) {
  const Allocation& allocation = allocation_holding(address, size);
  if (allocation.memory == Memory::device && allocation.device != launch.device) {
    fail(ILLEGAL_ADDRESS, "a kernel on device %d touches memory of device %d", launch.device, allocation.device);
  }
  launch.recent_allocation[pc] = &allocation;
  return allocation.bytes + (address - allocation.address);
}

// The common case: all lanes are aligned, and inside the allocation that this instruction touched last.
bool Warp::locate_in_recent(Register base, s64 offset, u32 size, u8** places) {
  const Allocation* allocation = launch.recent_allocation[pc];
  if (!allocation || allocation->size < size) return false;
  const Values& addresses = registers_[base];
  const u64 mask = active, start = allocation->address, last = allocation->size - size;
  u8* const bytes = allocation->bytes;
  u64 outside = 0, low_bits = start;
#pragma GCC ivdep
  for (u64 lane = 0; lane < LANES; ++lane) {
    u64 distance = (addresses.lane[lane] + offset - start) & -(mask >> lane & 1);
    outside |= distance | (last - distance);
    low_bits |= distance;
    places[lane] = bytes + distance;
  }
  return s64(outside) >= 0 && !(low_bits & (size - 1));
}

u8* Warp::locate_lane(const Instruction& in, Space space, u64 address, u32 size, Access access, u32 lane) {
  if (address & (size - 1)) {
    fail(MISALIGNED_ADDRESS, "misaligned: lane %u touches %u bytes at an address that ends in %#04x", lane, size,
         u8(address));
  }
  if (space == Space::generic) {
    space = address - SHARED_WINDOW < WINDOW_SIZE  ? Space::shared
            : address - LOCAL_WINDOW < WINDOW_SIZE ? Space::local
                                                   : Space::global;
  }
  switch (space) {
    case Space::shared:
      return launch.shared.touch(access, address, size, 1u << lane);
    case Space::local:
      return within(local_.data() + lane * launch.local_bytes, launch.local_bytes, u32(address), size, "local memory");
    case Space::param:
      return within(launch.parameters, launch.parameter_bytes, address, size, "parameters");
    default:
      if (space == Space::global) ++(access == Access::read ? counters.global_loads : counters.global_stores);
      // LLVM widens an aligned read-only load past a buffer's end. That is harmless on a GPU, and gives poison here.
      return locate_global(address, in.nc && in.vector > 1 ? 1 : size);
  }
}

void Warp::locate(const Instruction& in, Space space, Register base, s64 offset, u32 size, Access access,
                  u8** places) {
  if ((space == Space::global || space == Space::generic) && locate_in_recent(base, offset, size, places)) {
    (access == Access::read ? counters.global_loads : counters.global_stores) += __builtin_popcount(active);
    return;
  }
  for (u32 lane : Each{~active}) places[lane] = spare_bytes;
  if (space == Space::shared) return launch.shared.touch_each(access, registers_[base], offset, size, active, places);
  for (u32 lane : Each{active}) {
    places[lane] = locate_lane(in, space, registers_[base][lane] + offset, size, access, lane);
  }
}
