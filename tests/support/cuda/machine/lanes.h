// The 32 lanes of a warp: sets of them, and a value for each.
#pragma once

#include "base.h"

constexpr u32 LANES = 32;
using Mask = u32;
constexpr Mask ALL_LANES = ~0u;

// One register of every lane. Bits above the register's own width are arbitrary: each reader cuts them off.
struct alignas(64) Values {
  u64 lane[LANES];

  u64& operator[](u32 index) { return lane[index]; }
  u64 operator[](u32 index) const { return lane[index]; }
};

// For `for (u32 lane : Each{mask})`.
struct Each {
  Mask rest;

  Each begin() const { return *this; }
  Mask end() const { return 0; }
  bool operator!=(Mask last) const { return rest != last; }
  u32 operator*() const { return __builtin_ctz(rest); }
  void operator++() { rest &= rest - 1; }
};
