// A PTX module, decoded and ready to run.
#pragma once

#include <string>
#include <vector>

#include "ptx/instruction.h"

struct Dimensions {
  u32 x = 1, y = 1, z = 1;

  u64 volume() const { return u64(x) * y * z; }
  bool operator==(const Dimensions&) const = default;
};

// Where a thread stands in its launch.
struct Position {
  Dimensions thread, block_size, block, grid_size;
  u32 lane;
};

struct Kernel {
  struct Constant {
    Register where;
    u64 value;
  };
  struct Special {
    Register where;
    u32 (*value)(const Position&);
  };
  struct Parameter {
    u32 offset, size;
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<std::string> source;  // Of each instruction, for messages.
  std::vector<std::vector<u32>> branch_lists;
  std::vector<Constant> constants;
  std::vector<Special> specials;
  std::vector<Parameter> parameters;
  u32 registers = 1, parameter_bytes = 0, local_bytes = 0;
  u32 shared_bytes = 0;           // The static part.
  u32 dynamic_shared_offset = 0;  // Where the dynamic part begins.
  u64 most_threads = 1024;
  Dimensions required_block = {0, 0, 0};
  bool has_barrier = false;
};

struct Module {
  struct Variable {
    std::string name;
    u64 address, size;
  };

  int target = 0;  // 80 for sm_80.
  std::vector<Kernel> kernels;
  std::vector<Variable> variables;  // In the device's memory. The module's owner frees them.
};

void read_module(const char* ptx, int device, Module& module);
