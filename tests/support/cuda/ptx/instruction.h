// One decoded PTX instruction.
#pragma once

#include "base.h"

struct Warp;
struct Instruction;

// Immediates, symbols and special registers are given registers too, so every operand is one of these.
using Register = u32;
// Stands for `_`, and for an operand that is absent.
constexpr Register SINK = 0;

using Handler = void (*)(const Instruction&, Warp&);

// What the scheduler must do about an instruction, besides calling its handler.
enum class Flow : u8 {
  straight,
  branch,
  indexed_branch,
  exit,
  barrier,     // Waits for every thread of the block.
  whole_warp,  // Waits for all 32 lanes.
  members,     // Waits for the lanes that its last operand names.
};

enum class Kind : u8 { none, bits, unsigned_, signed_, f16, bf16, tf32, f32, f64 };

struct Type {
  Kind kind = Kind::none;
  u8 bits = 0;   // Of one element.
  u8 count = 1;  // 2 for f16x2 and bf16x2.

  bool is_float() const { return kind >= Kind::f16; }
  bool is_signed() const { return kind == Kind::signed_; }
};

enum class Space : u8 { generic, global, constant, shared, local, param };
enum class Rounding : u8 { nearest_even, nearest_away, zero, down, up };
enum class Logic : u8 { none, and_, or_, xor_ };

// A comparison is the set of outcomes for which it holds.
enum Outcome : u8 { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

struct Modifiers {
  Type types[4];  // In the order written.
  Space space = Space::generic;
  Rounding rounding = Rounding::nearest_even;
  Logic logic = Logic::none;
  u8 comparison = 0;
  u8 vector = 1;          // .v2, .v4, or the .x2 and .x4 of ldmatrix.
  bool integral = false;  // Rounds to a whole number, as .rni does.
  bool ftz = false, sat = false, satfinite = false, relu = false, nan = false, nc = false, trans = false;
};

struct Instruction : Modifiers {
  static constexpr int MOST_OPERANDS = 14;  // Those of mma.

  Handler execute = nullptr;
  Flow flow = Flow::straight;
  Register guard = SINK;
  bool guard_negated = false;
  bool source_negated = false;  // The `!p` of setp and vote.
  bool ends_in_predicate = false;
  u8 count = 0;
  Register operands[MOST_OPERANDS] = {};  // As written, with vectors flattened and an address as its base.
  Register second_result = SINK;          // The p of `d|p`.
  s64 offsets[2] = {};                    // Of each address.
  u32 target = 0;                         // Of a branch: an instruction, or a list of them.
};
