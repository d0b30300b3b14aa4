// Copies and fills.
#include "driver/driver.h"
#include "machine/global_memory.h"

namespace {

// Host memory that the driver knows nothing of.
bool is_pageable(u64 address) { return address < SHARED_WINDOW && !allocation_at(address); }

u8* copy_end(u64 address, u64 size) {
  return is_pageable(address) ? reinterpret_cast<u8*>(address) : bytes_at(address, size);
}

// Pageable memory is staged: it is read, or written, before the call returns.
void start_copy(u64 destination, u64 source, u64 size, Stream* stream) {
  Work work = copy_work(destination, source, size);
  if (is_pageable(source) || is_pageable(destination)) refuse_capture(stream);
  if (is_pageable(source)) {
    const u8* bytes = copy_end(source, size);
    work = [=, staged = std::vector<u8>(bytes, bytes + size)] {
      copy_work(destination, reinterpret_cast<u64>(staged.data()), size)();
    };
  }
  enqueue(stream, std::move(work));
  if (is_pageable(destination)) wait_for_device();
}

void copy_and_wait(u64 destination, u64 source, u64 size) {
  enqueue(nullptr, copy_work(destination, source, size));
  wait_for_device();
}

}  // namespace

// The ends are checked now, and again when the work is done, by when they may have been freed.
Work copy_work(u64 destination, u64 source, u64 size) {
  copy_end(destination, size);
  copy_end(source, size);
  return [=] {
    ++counters.copies;
    memmove(copy_end(destination, size), copy_end(source, size), size);
  };
}

Work fill_work(u64 destination, u32 value, u32 element_size, u64 count) {
  if (destination % element_size) fail(INVALID_VALUE, "misaligned: a fill of %u-byte elements", element_size);
  bytes_at(destination, element_size * count);
  return [=] {
    u8* bytes = bytes_at(destination, element_size * count);
    for (u64 index = 0; index < count; ++index) memcpy(bytes + index * element_size, &value, element_size);
  };
}

// Under unified addressing the addresses say which way a copy goes.
#define ASYNC_COPY(name)                                                          \
  API name(u64 destination, u64 source, u64 size, Stream* stream) {               \
    return call(__func__, [&] { start_copy(destination, source, size, stream); }); \
  }
ASYNC_COPY(cuMemcpyAsync)
ASYNC_COPY(cuMemcpyHtoDAsync_v2)
ASYNC_COPY(cuMemcpyDtoHAsync_v2)
ASYNC_COPY(cuMemcpyDtoDAsync_v2)

#define BLOCKING_COPY(name)                                                   \
  API name(u64 destination, u64 source, u64 size) {                           \
    return call(__func__, [&] { copy_and_wait(destination, source, size); }); \
  }
BLOCKING_COPY(cuMemcpy)
BLOCKING_COPY(cuMemcpyHtoD_v2)
BLOCKING_COPY(cuMemcpyDtoH_v2)

API cuMemcpyDtoD_v2(u64 destination, u64 source, u64 size) {
  return call(__func__, [&] { start_copy(destination, source, size, nullptr); });
}

#define FILL(BITS)                                                                                    \
  API cuMemsetD##BITS##Async(u64 destination, u##BITS value, u64 count, Stream* stream) {             \
    return call(__func__, [&] { enqueue(stream, fill_work(destination, value, BITS / 8, count)); }); \
  }                                                                                                   \
  API cuMemsetD##BITS##_v2(u64 destination, u##BITS value, u64 count) {                               \
    return cuMemsetD##BITS##Async(destination, value, count, nullptr);                                \
  }
FILL(8)
FILL(16)
FILL(32)
