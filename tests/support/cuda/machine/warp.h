// A warp: 32 threads that execute one instruction at a time, as loops over their lanes.
#pragma once

#include <vector>

#include "machine/global_memory.h"
#include "machine/lanes.h"
#include "machine/shared_memory.h"
#include "ptx/instruction.h"

struct Kernel;

// What the warps of a launch share.
struct Launch {
  const Kernel& kernel;
  int device;
  u8* parameters;
  u32 parameter_bytes, local_bytes;
  SharedMemory shared;
  // For each instruction, the allocation that it touched last, and will most likely touch again.
  std::vector<const Allocation*> recent_allocation;
};

struct AsyncCopy {
  u32 lane, group, address, size;
  u8 bytes[16];
};

class Warp {
 public:
  Warp(Launch& launch, Values* registers);

  void start(Mask lanes);
  // Runs until every lane has exited, or stands at a barrier.
  void run();

  Values& operator[](Register index) { return registers_[index]; }
  // Sets the register in the active lanes.
  void write(Register index, const Values& values);
  Mask lanes_where(Register predicate);

  // Checks an access of `size` bytes by every active lane, and gives the place of each. The places of the
  // other lanes are safe to read.
  void locate(const Instruction& in, Space space, Register base, s64 offset, u32 size, Access access, u8** places);
  u8* locate_global(u64 address, u32 size);

  Launch& launch;
  u32 pc = 0;
  Mask live = 0;    // Have not exited.
  Mask active = 0;  // Execute the present instruction: they stand at it, and its guard holds.
  std::vector<AsyncCopy> copies;
  u32 committed_groups[LANES];

 private:
  Mask guarded(const Instruction& in);
  void park(Mask lanes, u32 at);
  u32 earliest(Mask parked) const;
  Mask parked_at(u32 place, Mask parked) const;
  void schedule();
  bool converge(const Instruction& in);
  void branch_by_index(const Instruction& in);
  bool locate_in_recent(Register base, s64 offset, u32 size, u8** places);
  u8* locate_lane(const Instruction& in, Space space, u64 address, u32 size, Access access, u32 lane);

  Values* registers_;
  std::vector<u8> local_;
  Mask running_ = 0;  // Stand at `pc`. The other live lanes are parked.
  Mask waiting_ = 0;  // Parked at a barrier or collective, until the others come.
  u32 resume_at_[LANES];
  u32 next_parked_ = 0;  // The first instruction at which a lane is parked and not waiting.
};
