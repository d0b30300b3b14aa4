// Allocating and freeing: device, pooled, pinned, managed and registered memory.
#include "driver/driver.h"
#include "machine/global_memory.h"

struct Pool {
  static constexpr char KIND[] = "memory pool";
  int device;
};

// The start of CUmemPoolProps.
struct PoolProperties {
  int allocation_type, handle_types, location_type, device;
};

namespace {

u64 counted_allocation(Memory memory, u64 size, int device) {
  ++counters.allocations;
  return allocate(memory, size, device).address;
}

u64 address_of(const void* pointer) { return reinterpret_cast<u64>(pointer); }

// As on a GPU, this waits for the work that may still use the memory.
void free_memory(u64 address, Memory memory) {
  drain();
  const Allocation* allocation = allocation_at(address);
  Memory actual = allocation && allocation->memory != Memory::managed ? allocation->memory : Memory::device;
  if (!allocation || actual != memory) {
    fail(memory == Memory::registered ? HOST_MEMORY_NOT_REGISTERED : INVALID_VALUE,
         "%#lx was freed already, or is not this call's to free", address);
  }
  release(address);
}

}  // namespace

API cuMemAlloc_v2(u64* address, u64 size) {
  return call(__func__, [&] { *address = counted_allocation(Memory::device, size, current_context().device); });
}

API cuMemAllocManaged(u64* address, u64 size, u32) {
  return call(__func__, [&] { *address = counted_allocation(Memory::managed, size, current_context().device); });
}

API cuMemFree_v2(u64 address) {
  return call(__func__, [&] { free_memory(address, Memory::device); });
}

API cuMemPrefetchAsync(u64 address, u64 size, int, Stream* stream) {
  return call(__func__, [&] {
    context_of(stream);
    if (allocation_holding(address, size).memory != Memory::managed) fail(INVALID_VALUE, "the memory is not managed");
  });
}

API cuMemHostAlloc(u64* pointer, u64 size, u32) {
  return call(__func__, [&] { *pointer = counted_allocation(Memory::pinned, size, current_context().device); });
}

API cuMemAllocHost_v2(u64* pointer, u64 size) { return cuMemHostAlloc(pointer, size, 0); }

API cuMemFreeHost(void* pointer) {
  return call(__func__, [&] { free_memory(address_of(pointer), Memory::pinned); });
}

API cuMemHostRegister_v2(void* pointer, u64 size, u32) {
  return call(__func__, [&] {
    register_memory(pointer, size, current_context().device);
    ++counters.allocations;
  });
}

API cuMemHostUnregister(void* pointer) {
  return call(__func__, [&] { free_memory(address_of(pointer), Memory::registered); });
}

API cuMemHostGetDevicePointer_v2(u64* address, void* pointer, u32) {
  return call(__func__, [&] {
    const Allocation* allocation = allocation_at(address_of(pointer));
    if (!allocation || allocation->memory == Memory::device) fail(INVALID_VALUE, "%p is not pinned", pointer);
    *address = address_of(pointer);
  });
}

// A pool keeps nothing, so its settings have no effect.
API cuMemPoolCreate(Pool** pool, const PoolProperties* properties) {
  return call(__func__, [&] {
    check_device(properties->device);
    *pool = adopt(new Pool{properties->device});
  });
}

API cuMemPoolDestroy(Pool* pool) {
  return call(__func__, [&] { destroy(pool); });
}

API cuMemPoolSetAttribute(Pool* pool, int, void*) {
  return call(__func__, [&] { checked(pool); });
}

// The attributes before CU_MEMPOOL_ATTR_RELEASE_THRESHOLD are ints, and the rest sizes.
API cuMemPoolGetAttribute(Pool* pool, int attribute, void* value) {
  return call(__func__, [&] {
    checked(pool);
    memset(value, 0, attribute < 4 ? sizeof(int) : sizeof(u64));
  });
}

API cuMemPoolTrimTo(Pool* pool, u64) {
  return call(__func__, [&] { checked(pool); });
}

API cuMemPoolSetAccess(Pool*, const void*, u64) {
  return call(__func__, [&] { fail(NOT_SUPPORTED, "access between devices is not emulated"); });
}

API cuMemAllocFromPoolAsync(u64* address, u64 size, Pool* pool, Stream* stream) {
  return call(__func__, [&] {
    refuse_capture(stream);
    *address = counted_allocation(Memory::device, size, checked(pool).device);
  });
}

API cuMemAllocAsync(u64* address, u64 size, Stream* stream) {
  return call(__func__, [&] {
    refuse_capture(stream);
    *address = counted_allocation(Memory::device, size, context_of(stream).device);
  });
}

API cuMemFreeAsync(u64 address, Stream* stream) {
  return call(__func__, [&] {
    refuse_capture(stream);
    enqueue(stream, [=] { release(address); });
  });
}
