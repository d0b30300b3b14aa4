#!/usr/bin/env python3
"""Prove lowerdeck on a GPU: `build` a bundle where the compiler is, carry it over, and `run` it there.

`run` needs only lowerdeck and IREE's runtime. Where PyTorch is installed it also times the same workloads.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gpu.workloads import WORKLOADS, write_network

import lowerdeck
from lowerdeck._bench.timing import measure
from lowerdeck._bundle import replay
from lowerdeck._bundle.manifest import REPORT, Bundle, read_bundle
from lowerdeck._bundle.writing import BundleWriter
from lowerdeck._data.random_inputs import random_inputs

_MOST_BYTES = 40_000_000
_TARGETS = ("cuda:sm_80", "vulkan:ampere")
# Large files that add no new kind of layer.
_LEFT_OUT = ("emnist", "findfour-f16", "ssdocr-f16", "uxmodel-f16", "deeplab_uint8")
_LARGEST_TEST_BYTES = 40_000
# The oracle's tolerance, widened for the 10-bit products of TF32, which PyTorch's convolutions default to.
_TORCH_TOLERANCE = 1e-2


def _suits_a_bundle(case: Any) -> bool:
    """Special values and ill-conditioned sums have error bounds that only Arm's verifier knows."""
    modes = {entry.get("mode") for entry in case.section("meta", "compliance", "tensors").values()}
    recipes = {entry.get("generator") for entry in case.section("meta", "data_gen", "tensors").values()}
    size = sum(
        file.stat().st_size
        for file in case.folder.iterdir()
        if not file.name.startswith(("precise", "bounds"))
    )
    is_plain = modes == {"EXACT"} or (modes == {"ULP"} and "SPECIAL" not in recipes)
    return is_plain and size <= _LARGEST_TEST_BYTES and not case.is_unpredictable


def _cases(
    samples: Path | None, scratch: Path
) -> Iterator[tuple[str, lowerdeck.Model, dict[str, np.ndarray]]]:
    from gpu.samples import conformance, networks

    for name, workload in WORKLOADS.items():
        model = lowerdeck.load(write_network(workload, scratch / name), {"t0": workload.input_shape})
        yield name, model, random_inputs(model.inputs)
    if samples:
        yield from (sample for sample in networks(samples) if sample[0] not in _LEFT_OUT)
        yield from conformance(samples, _suits_a_bundle)


def build(options: argparse.Namespace) -> int:
    if not options.samples:
        print("no --samples: the bundle holds only the timed workloads")
    writer = BundleWriter(options.folder, options.target or _TARGETS)
    with tempfile.TemporaryDirectory() as scratch:
        for name, model, inputs in _cases(options.samples, Path(scratch)):
            writer.add(name, model, inputs)
            print(f"{writer.size / 1e6:5.1f} MB  {name}", flush=True)
    if writer.size >= _MOST_BYTES:
        print(f"the bundle would be over {_MOST_BYTES / 1e6:.0f} MB; name fewer targets", file=sys.stderr)
        return 2
    writer.finish()
    return 0


def _time_torch(bundle: Bundle, seconds: float) -> Iterator[dict[str, Any]]:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    for case in [case for case in bundle.cases if case.name in WORKLOADS]:
        artifact = lowerdeck.Artifact(bundle.read(next(iter(case.artifacts.values()))))
        (x,), (wanted,) = (
            bundle.arrays(*stored).values()
            for stored in ((case.inputs, artifact.inputs), (case.expected, artifact.outputs))
        )
        with torch.inference_mode():
            result, latencies = _torch_latencies(torch, device, case.name, x, seconds)
        largest = np.abs(wanted).max(where=np.isfinite(wanted), initial=0)
        error = float(np.abs(result.reshape(wanted.shape) - wanted).max() / largest)
        name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
        facts = {"case": case.name, "version": torch.__version__, "device": name, "error": error}
        yield facts | {"is_same_work": error <= _TORCH_TOLERANCE} | latencies


def _torch_latencies(
    torch: Any, device: str, name: str, x: np.ndarray, seconds: float
) -> tuple[np.ndarray, dict[str, Any]]:
    forward, resident = WORKLOADS[name].in_torch(torch, device), torch.from_numpy(x).to(device)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    calls = {
        "with_transfers": lambda: forward(torch.from_numpy(x).to(device)).cpu().numpy(),
        "without_transfers": lambda: (forward(resident), wait()),
    }
    latencies = {key: {"median_us": latency.median * 1e6} for key, latency in measure(calls, seconds).items()}
    return calls["with_transfers"](), latencies


def run(options: argparse.Namespace) -> int:
    destination = options.report or options.folder / REPORT
    status = replay.main([str(options.folder), "-o", str(destination), "--seconds", str(options.seconds)])
    if not find_spec("torch"):
        print("PyTorch is not installed, so there is nothing to compare with")
        return status
    report = json.loads(destination.read_text())
    report["pytorch"] = list(_time_torch(read_bundle(options.folder), options.seconds))
    destination.write_text(json.dumps(report, indent=2))
    print("\nmedian us, with and without transfers")
    for peer in report["pytorch"]:
        ours = [r for r in report["results"] if r["case"] == peer["case"] and r["verdict"] == "pass"]
        label = f"PyTorch on {peer['device']}" + ("" if peer["is_same_work"] else " (DIFFERENT RESULT)")
        for name, row in [*((r["target"], r) for r in ours), (label, peer)]:
            whole, alone = (row[key]["median_us"] for key in ("with_transfers", "without_transfers"))
            print(f"{peer['case']:<20}{whole:>12,.1f}{alone:>12,.1f}  {name}")
    return status if all(peer["is_same_work"] for peer in report["pytorch"]) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    building, running = commands.add_parser("build"), commands.add_parser("run")
    for command, action in ((building, build), (running, run)):
        command.add_argument("folder", type=Path, metavar="DIR")
        command.set_defaults(action=action)
    building.add_argument("--target", action="append", help=f"by default {', '.join(_TARGETS)}")
    building.add_argument("--samples", type=Path, default=os.environ.get("LOWERDECK_SAMPLES") or None)
    running.add_argument("-o", type=Path, dest="report", metavar="FILE")
    running.add_argument("--seconds", type=float, default=1.0, help="how long to time each case")
    options = parser.parse_args()
    if options.action is run and not options.seconds > 0:
        parser.error("--seconds must be above 0")
    try:
        return int(options.action(options))
    except lowerdeck.Error as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
