// Branches and barriers. The scheduler in machine/warp.cc carries out most of them.
#include "instructions/table.h"

void add_control_rows(Table table) {
  table.with(Flow::branch).add("bra.uni?", "l", nullptr);
  table.with(Flow::indexed_branch).add("brx.idx.uni?", "rl", nullptr);
  table.with(Flow::exit).add("ret|exit.uni?", "", nullptr);
  table.with(Flow::barrier).add("bar|barrier.cta?.sync.aligned?", "r", nullptr);
  table.with(Flow::members).add("bar.warp.sync", "r", [](const Instruction&, Warp& warp) {
    warp.launch.shared.synchronise_warp();
  });
  table.add("trap", "", [](const Instruction&, Warp&) { fail(LAUNCH_FAILED, "the kernel trapped"); });
}
