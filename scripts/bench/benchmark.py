#!/usr/bin/env python3
"""lowerdeck beside stock IREE and the peer runtime, interleaved in one run, from numpy in to numpy out.

Needs the `peers` extra, and a folder of samples for all but the single convolution. docs/performance.md
holds the figures.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agreement import agrees, peer_agrees
from cases import Case, all_cases
from peers import fma_peak, peak_memory, stock_iree

import lowerdeck
from lowerdeck._bench.timing import measure
from lowerdeck._cli.output import print_table
from lowerdeck._compile import compile_with
from lowerdeck.core.targets import CompileOptions, Target
from lowerdeck.runtime.artifact import parts_of


def _is_right(case: Case, contestant: str, results: Any) -> bool:
    if contestant == "peer":
        return peer_agrees(results, case.model.outputs, case.expected)
    return agrees(results, case.expected)


def _latency_row(
    case: Case, options: argparse.Namespace, peak: float
) -> tuple[list[str], float | None, bool]:
    artifact = lowerdeck.compile(case.model)
    session = lowerdeck.Session(artifact, threads=options.threads)
    calls: dict[str, Callable[[], Any]] = {"ours": lambda: session.run(case.inputs)}
    if case.peer:
        calls["peer"] = case.peer(options.threads)
    if not options.no_stock:
        for name, (stock, _) in stock_iree(case.model, options.threads).items():
            calls[name] = lambda stock=stock: stock.run(case.inputs)  # type: ignore[misc]
    times = {name: latency.median for name, latency in measure(calls, options.seconds * len(calls)).items()}
    wrong = [name for name, call in calls.items() if not _is_right(case, name, call())]
    ours = times.pop("ours")
    # A wrong result's time is no measure.
    times = {name: seconds for name, seconds in times.items() if name not in wrong}
    peer = times.pop("peer", None)
    fastest_stock = min(times.values(), default=None)
    gmacs = parts_of(artifact).build.multiply_adds / ours / 1e9
    verdict = f"mismatch: {'; '.join(wrong)}" if wrong else "pass"
    row = [case.name, f"{ours * 1e6:,.1f}", case.peer_name]
    for other in (peer, fastest_stock):
        row += [f"{other * 1e6:,.1f}", f"{other / ours:.2f}x"] if other else ["-", "-"]
    row += [f"{gmacs:.1f}", f"{gmacs / peak / options.threads:.0%}", verdict]
    return row, peer / ours if peer else None, not wrong


def _print_costs(case: Case) -> None:
    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    cold = seconds(
        lambda: compile_with(lowerdeck.load(case.path), [Target("cpu")], CompileOptions(use_cache=False))
    )
    artifact = lowerdeck.compile(case.model)
    cached = seconds(lambda: lowerdeck.compile(lowerdeck.load(case.path)))
    stock = {name: spent for name, (_, spent) in stock_iree(case.model, 1).items()}
    print(f"{case.name}: compile {cold:.1f} s cold, {cached:.2f} s cached")
    for name, spent in stock.items():
        print(f"  {name}: {spent:.1f} s, so a cold compile takes {cold / spent:.2f} of its time")
    if case.peer_name == "LiteRT":
        ours, theirs = peak_memory(artifact, case.path.with_suffix(".tflite"))
        print(f"  peak memory {ours / 1e6:.0f} MB, LiteRT's {theirs / 1e6:.0f} MB: {ours / theirs:.2f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose name contains one of these")
    parser.add_argument("--samples", type=Path, default=os.environ.get("LOWERDECK_SAMPLES"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contestant in each case")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock IREE, which compiles slowly")
    parser.add_argument("--costs", action="store_true", help="measure compile time and memory, not latency")
    options = parser.parse_args()
    cases = [make() for name, make in all_cases(options.samples).items() if _is_chosen(name, options.names)]
    if not cases:
        parser.error("no case has such a name; all but one need --samples or LOWERDECK_SAMPLES")
    if options.costs:
        for case in cases:
            _print_costs(case)
        return 0
    peak = fma_peak()
    rows, ratios, verdicts = zip(*(_latency_row(case, options, peak) for case in cases))
    print(f"threads: {options.threads}; one core's f32 FMA peak: {peak:.1f} GMAC/s; median latencies")
    columns = [
        "case",
        "ours µs",
        "peer",
        "µs",
        "ratio",
        "stock IREE µs",
        "ratio",
        "GMAC/s",
        "of peak",
        "result",
    ]
    print_table(columns, rows)
    against_litert = [ratio for case, ratio in zip(cases, ratios) if ratio and case.peer_name == "LiteRT"]
    if against_litert:
        print(f"geometric mean against LiteRT: {math.prod(against_litert) ** (1 / len(against_litert)):.2f}x")
    return 0 if all(verdicts) else 1


def _is_chosen(name: str, wanted: list[str]) -> bool:
    return not wanted or any(part in name for part in wanted)


if __name__ == "__main__":
    sys.exit(main())
