#include "machine/shared_memory.h"

namespace {

const char* const ACCESS_NAMES[] = {"read", "write", "atomic update"};

}  // namespace

SharedMemory::SharedMemory(u32 size) : bytes_(size), in_flight_(size) {
  for (History& history : histories_) {
    history.time.resize(size);
    history.lanes.resize(size);
  }
}

void SharedMemory::start_block() {
  bytes_.assign(bytes_.size(), POISON);
  if (copies_in_flight_) in_flight_.assign(in_flight_.size(), false);
  copies_in_flight_ = 0;
  pass_barrier();
}

// The size is a constant and the loops have no branches, so that each becomes a few vector instructions.
template <u32 SIZE>
void SharedMemory::check_and_record(Access access, u32 address, u32 lanes) {
  const u32 now = now_, barrier = barrier_time_, others_span = warp_time_ - barrier_time_;
  for (Access earlier : {Access::read, Access::write, Access::atomic}) {
    const History& history = histories_[int(earlier)];
    if (history.latest < barrier || (earlier == access && access != Access::write)) continue;
    const u32 *time = &history.time[address], *by = &history.lanes[address];
    u32 race = 0;
#pragma GCC unroll 1
    for (u32 i = 0; i < SIZE; ++i) race |= (time[i] - barrier < others_span) | ((time[i] == now) & (by[i] != lanes));
    if (race) {
      fail(LAUNCH_FAILED, "shared-memory race: lane %d's %s at offset %u, and another thread's %s, have no barrier "
           "between them", __builtin_ctz(lanes), ACCESS_NAMES[int(access)], address, ACCESS_NAMES[int(earlier)]);
    }
  }
  History& history = histories_[int(access)];
  history.latest = now;
  u32 *time = &history.time[address], *by = &history.lanes[address];
#pragma GCC ivdep
#pragma GCC unroll 1
  for (u32 i = 0; i < SIZE; ++i) {
    // Another warp's access races with all that this one could, so its time is kept.
    u32 before = time[i];
    by[i] = (by[i] & -u32(before == now)) | lanes;
    time[i] = before - barrier < others_span ? before : now;
  }
}

u8* SharedMemory::touch(Access access, u32 address, u32 size, u32 lanes) {
  if (u64(address) + size > bytes_.size()) {
    fail(ILLEGAL_ADDRESS, "out of bounds: %u bytes at offset %u of %zu bytes of shared memory", size, address,
         bytes_.size());
  }
  if (copies_in_flight_ && memchr(&in_flight_[address], true, size)) {
    fail(LAUNCH_FAILED, "shared-memory race: lane %d's %s at offset %u, where a cp.async was not waited for",
         __builtin_ctz(lanes), ACCESS_NAMES[int(access)], address);
  }
  switch (size) {
    case 1: check_and_record<1>(access, address, lanes); break;
    case 2: check_and_record<2>(access, address, lanes); break;
    case 4: check_and_record<4>(access, address, lanes); break;
    case 8: check_and_record<8>(access, address, lanes); break;
    case 16: check_and_record<16>(access, address, lanes); break;
    default: fail(NOT_SUPPORTED, "an access of %u bytes to shared memory", size);
  }
  return &bytes_[address];
}

void SharedMemory::set_in_flight(u32 address, u32 size, bool in_flight) {
  memset(&in_flight_[address], in_flight, size);
  copies_in_flight_ += in_flight ? 1 : -1;
}
