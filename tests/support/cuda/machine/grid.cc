#include "machine/grid.h"

#include "machine/warp.h"

namespace {

Dimensions coordinates(u64 index, Dimensions size) {
  return {u32(index % size.x), u32(index / size.x % size.y), u32(index / size.x / size.y)};
}

// The warps of a block. They are set up once, and run every block of the grid in turn.
class Block {
 public:
  Block(Launch& launch, const LaunchShape& shape) : launch_(launch), kernel_(launch.kernel) {
    for (u32 thread = 0; thread < shape.block.volume(); ++thread) {
      positions_.push_back({coordinates(thread, shape.block), shape.block, {}, shape.grid, thread % LANES});
    }
    u32 count = (positions_.size() + LANES - 1) / LANES;
    // Without a barrier each warp ends before the next begins, and one set of registers stays in the cache.
    u32 sets = kernel_.has_barrier ? count : 1;
    Values poison;
    memset(&poison, POISON, sizeof poison);
    registers_.assign(sets * kernel_.registers, poison);
    for (u32 index = 0; index < count; ++index) {
      Warp& warp = warps_.emplace_back(launch, &registers_[index % sets * kernel_.registers]);
      if (index >= sets) continue;
      for (auto [where, value] : kernel_.constants) {
        for (u64& lane : warp[where].lane) lane = value;
      }
    }
  }

  void run(Dimensions block) {
    try {
      launch_.shared.start_block();
      for (current_ = 0; current_ < warps_.size(); ++current_) {
        start_warp(block);
        run_warp();
      }
      while (meet_at_barrier()) {
        for (current_ = 0; current_ < warps_.size(); ++current_) run_warp();
      }
    } catch (const Fault& fault) {
      fail(fault.status, "%s; in warp %u of block (%u, %u, %u) of %s, at %s", fault.message, current_, block.x,
           block.y, block.z, kernel_.name.c_str(), kernel_.source[warps_[current_].pc].c_str());
    }
  }

 private:
  u32 width(u32 warp) const { return std::min<u32>(LANES, positions_.size() - warp * LANES); }
  Mask lanes_of(u32 warp) const { return ALL_LANES >> (LANES - width(warp)); }

  void start_warp(Dimensions block) {
    Warp& warp = warps_[current_];
    warp.start(lanes_of(current_));
    for (u32 lane = 0; lane < width(current_); ++lane) {
      Position& position = positions_[current_ * LANES + lane];
      position.block = block;
      for (auto [where, value] : kernel_.specials) warp[where][lane] = value(position);
    }
  }

  void run_warp() {
    launch_.shared.start_warp();
    warps_[current_].run();
  }

  // False once all have exited. A GPU lets a barrier go when the missing threads exit, but CUDA C++ and Vulkan,
  // which shares the kernels, both forbid relying on that.
  bool meet_at_barrier() {
    current_ = 0;
    while (current_ < warps_.size() && !warps_[current_].live) ++current_;
    if (current_ == warps_.size()) return false;
    Warp& first = warps_[current_];
    for (u32 index = 0; index < warps_.size(); ++index) {
      bool whole = warps_[index].live == lanes_of(index);
      if (whole && warps_[index].pc == first.pc) continue;
      --first.pc;  // So that the message shows the barrier, which it has just passed.
      fail(LAUNCH_FAILED, "divergent barrier: threads of warp %u %s", index,
           whole ? "wait at another barrier" : "have exited");
    }
    launch_.shared.pass_barrier();
    return true;
  }

  Launch& launch_;
  const Kernel& kernel_;
  std::vector<Position> positions_;
  std::vector<Values> registers_;
  std::vector<Warp> warps_;
  u32 current_ = 0;
};

}  // namespace

void run_grid(const Kernel& kernel, const LaunchShape& shape, std::vector<u8> parameters, int device) {
  Launch launch{kernel,
                device,
                parameters.data(),
                kernel.parameter_bytes,
                kernel.local_bytes,
                SharedMemory(kernel.dynamic_shared_offset + shape.dynamic_shared_bytes),
                std::vector<const Allocation*>(kernel.code.size())};
  Block block(launch, shape);
  // CUDA promises no order of blocks. Going backwards shows a kernel that relies on the obvious one.
  for (u64 index = shape.grid.volume(); index--;) block.run(coordinates(index, shape.grid));
}
