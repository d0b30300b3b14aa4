"""A target, and the one parser of its name."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..graph.errors import InvalidInput, Unsupported
from .cpus import CPU_LEVELS
from .gpus import Gpu, cuda_gpu, vulkan_gpu

BACKENDS = ("cpu", "vulkan", "cuda")


@dataclass(frozen=True)
class Target:
    backend: str
    # Empty where the user named only the back end. `runtime.devices.resolve_targets` then picks the chip.
    chip: str = ""

    @staticmethod
    def parse(name: str) -> "Target":
        backend, colon, chip = name.partition(":")
        if backend not in BACKENDS:
            raise InvalidInput(f"unknown target {name!r}; the targets are {', '.join(BACKENDS)}")
        target = Target(backend, chip)
        # `gpu` refuses an unknown GPU by name.
        if colon and not target.gpu and chip not in CPU_LEVELS:
            raise Unsupported(f"unknown target {name!r}; cpu has {', '.join(CPU_LEVELS)}")
        return target

    @property
    def name(self) -> str:
        return f"{self.backend}:{self.chip}" if self.chip else self.backend

    def __str__(self) -> str:
        return self.name

    def symbol(self, name: str) -> str:
        """What its code for an entry is called in an artifact of several targets."""
        return f"{self.chip.replace('-', '_') if self.backend == 'cpu' else self.backend}_{name}"

    @property
    def gpu(self) -> Gpu | None:
        """What its code may use of a GPU."""
        if self.backend == "cpu":
            return None
        return vulkan_gpu(self.chip) if self.backend == "vulkan" else cuda_gpu(self.chip)

    @property
    def is_lavapipe(self) -> bool:
        return self.chip.startswith("llvmpipe")


def parse_targets(names: str | Iterable[str]) -> tuple[Target, ...]:
    """Commas join the targets of one artifact."""
    joined = names if isinstance(names, str) else ",".join(names)
    return tuple(dict.fromkeys(map(Target.parse, joined.split(","))))


def names_of(targets: Iterable[Target]) -> str:
    return ",".join(target.name for target in targets)
