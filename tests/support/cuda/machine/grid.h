// Runs every block of a launch.
#pragma once

#include "ptx/module.h"

struct LaunchShape {
  Dimensions grid, block;
  u32 dynamic_shared_bytes;
};

void run_grid(const Kernel& kernel, const LaunchShape& shape, std::vector<u8> parameters, int device);
