#include "machine/global_memory.h"

#include <cstdlib>
#include <map>

namespace {

constexpr u64 ALIGNMENT = 256;  // What cuMemAlloc promises.
// Between allocations, so that no 32-bit index leads from one into another. No address is used twice.
constexpr u64 GAP = u64(1) << 36;

// Never destroyed, since a driver's threads may outlive static destructors.
auto& allocations = *new std::map<u64, Allocation>;
u64 next_address = LOCAL_WINDOW + GAP;

// The last allocation that begins at or before the address.
const Allocation* preceding(u64 address) {
  auto after = allocations.upper_bound(address);
  return after == allocations.begin() ? nullptr : &(--after)->second;
}

}  // namespace

const Allocation& allocate(Memory memory, u64 size, int device) {
  if (!size) fail(INVALID_VALUE, "an allocation of no bytes");
  u64 padded = (size / ALIGNMENT + 1) * ALIGNMENT;
  u8* bytes = size < GAP ? static_cast<u8*>(aligned_alloc(ALIGNMENT, padded)) : nullptr;
  if (!bytes) fail(OUT_OF_MEMORY, "no room for %lu bytes", size);
  memset(bytes, POISON, padded);
  u64 address = reinterpret_cast<u64>(bytes);
  if (memory == Memory::device) {
    address = next_address;
    next_address += padded + GAP;
  }
  return allocations[address] = {address, size, bytes, memory, device};
}

void register_memory(void* bytes, u64 size, int device) {
  u64 address = reinterpret_cast<u64>(bytes);
  if (!size || !bytes) fail(INVALID_VALUE, "no bytes to register");
  const Allocation* other = preceding(address + size - 1);
  if (other && other->address + other->size > address) {
    fail(HOST_MEMORY_ALREADY_REGISTERED, "the memory at %p is registered already", bytes);
  }
  allocations[address] = {address, size, static_cast<u8*>(bytes), Memory::registered, device};
}

void release(u64 address) {
  auto entry = allocations.find(address);
  if (entry == allocations.end()) fail(INVALID_VALUE, "no allocation begins at %#lx", address);
  if (entry->second.memory != Memory::registered) free(entry->second.bytes);
  allocations.erase(entry);
}

const Allocation* allocation_at(u64 address) {
  const Allocation* allocation = preceding(address);
  return allocation && address - allocation->address < allocation->size ? allocation : nullptr;
}

const Allocation& allocation_holding(u64 address, u64 size) {
  const Allocation* allocation = preceding(address);
  u64 offset = allocation ? address - allocation->address : GAP;
  if (!allocation || offset >= allocation->size + GAP / 2) {
    fail(ILLEGAL_ADDRESS, "out of bounds: %lu bytes at %#lx, which is in no allocation", size, address);
  }
  if (offset > allocation->size || size > allocation->size - offset) {
    fail(ILLEGAL_ADDRESS, "out of bounds: %lu bytes at offset %lu of an allocation of %lu", size, offset,
         allocation->size);
  }
  return *allocation;
}
