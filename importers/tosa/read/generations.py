"""Which generation a file belongs to, as far as its version stamp and its operator numbers tell."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ....core.graph import Unsupported
from .layouts import Generation, enums


class Stamp(NamedTuple):
    """Up to 0.60 writers left the stamp out. Absent numbers are -1."""

    major: int
    minor: int
    patch: int
    draft: bool

    @staticmethod
    def of(version: Mapping[str, Any]) -> "Stamp":
        major, minor, patch = (version.get(key, -1) for key in ("_major", "_minor", "_patch"))
        if major > 1:
            raise Unsupported(f"TOSA {major}.{minor} is newer than lowerdeck, which reads 0.22 to 1.1")
        return Stamp(major, minor, patch, version.get("_draft", major >= 1 or minor >= 70))

    @property
    def is_empty(self) -> bool:
        return self.major <= 0 and self.minor <= 0

    def describe(self, generation: Generation) -> str:
        if self.is_empty:
            return f"{generation // 100}.{generation % 100} (unstamped)"
        numbers = ".".join(str(max(number, 0)) for number in self[:3])
        return f"{numbers} draft" if self.draft else numbers


def by_stamp(stamp: Stamp) -> Generation:
    if stamp.major == 1:
        return Generation.V1_1 if stamp.minor >= 1 else Generation.V1_0
    if 0 < stamp.minor < Generation.V0_22:
        raise Unsupported(f"TOSA 0.{stamp.minor} is older than 0.22, the first that lowerdeck reads")
    reached = (generation for generation in Generation if generation <= min(stamp.minor, Generation.V0_90))
    return max(reached, default=Generation.V0_60)


def draft_generation(stamp: Stamp, operators: Sequence[tuple[int, int, int]]) -> Generation:
    """Drafts of 1.0 and 1.1 exist under both numberings. An operator is (op, attribute tag, input count)."""
    new, old = enums(Generation.V1_0)["Op"], enums(Generation.RC0)["Op"]
    sources = (new.index("CONST"), new.index("CONST_SHAPE"))
    if any(op == tag != 0 or (op in sources and not inputs) for op, tag, inputs in operators):
        return by_stamp(stamp)
    convolutions = {number for number, name in enumerate(old) if "CONV" in name}
    if any(op in convolutions and inputs == 3 for op, _, inputs in operators):
        return Generation.RC0
    return Generation.DRAFT_2024_12
