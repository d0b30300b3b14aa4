"""From a path to a validated network, or to a survey of one that may not run."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ...core.graph import Error, InvalidInput, LoadOptions, Network, Shape, Survey, Unsupported
from ...core.graph.cutting import cut
from ...core.graph.errors import blaming
from ...core.system.files import read_file
from ..coreml import folder
from .inference import Finding, Walk
from .read.input_shapes import default_shapes, settle, unknown_shapes_message
from .read.source import Source, read_source
from .read.weights import AbsentWeights, RandomWeights, StoredWeights, Weights
from .signature import doubt_notes, signature_of

_MAX_FAULTS_TOLD = 10
_NO_WEIGHTS = "the weights file is missing: pass --random-weights SEED to run the network with random weights"


def load(path: Path, options: LoadOptions) -> Network:
    net = folder.locate(path)
    if net.is_dir():
        raise Unsupported(f"a pipeline is run one Espresso stage at a time; {'; '.join(_stage_notes(net))}")
    study = _Study(read_source(net), options)
    if study.unsupported:
        more = len(study.unsupported) - _MAX_FAULTS_TOLD
        raise Unsupported("; ".join(study.unsupported[:_MAX_FAULTS_TOLD]) + f"; and {more} more" * (more > 0))
    if study.missing:
        raise InvalidInput("; ".join(study.missing))
    graph = cut(study.walk.graph(study.outputs), study.outputs)
    return Network("espresso", graph, signature_of(study.source, graph, study.notes))


def survey(path: Path, options: LoadOptions) -> Survey:
    net = folder.locate(path)
    if net.is_dir():
        kinds = Counter(kind for _, kind, _ in folder.stages(net))
        return Survey("Core ML pipeline", "", None, kinds, None, None, notes=tuple(_stage_notes(net)))
    study = _Study(read_source(net), options)
    source, findings = study.source, study.findings
    signature = None
    if all(name in study.walk.blobs for name in (*source.inputs, *study.outputs)):
        signature = signature_of(source, study.walk.graph(study.outputs), study.notes)
    counts = [finding.multiply_adds for finding in findings if finding.multiply_adds is not None]
    return Survey(
        "Espresso",
        str(source.version),
        signature,
        Counter(entry.type for entry in source.entries),
        sum(finding.parameters for finding in findings),
        sum(counts) if len(counts) == len(findings) else None,
        tuple(study.unsupported),
        (*study.missing, *study.notes),
    )


class _Study:
    """All that can be found out about the part of a network that its outputs need.

    A damaged network is an error here. What is unsupported or missing is only listed.
    """

    def __init__(self, source: Source, options: LoadOptions) -> None:
        self.source, self._seed = source, options.random_weights
        self.outputs = tuple(dict.fromkeys(options.outputs)) or source.outputs
        self._stored = _stored_weights(source.weights_file)
        shapes, self.notes = settle(source, options)
        self.walk = self._checked_walk(shapes)
        blobs = {*source.inputs, *(top for entry in source.entries for top in entry.tops)}
        # Only for its error, which suggests near names.
        cut(self.walk.graph(()), [name for name in self.outputs if name not in blobs])
        self.findings = _needed(self.walk.findings, self.outputs)
        self.unsupported = [*source.unsupported, *(str(f.error) for f in self.findings if f.error)]
        unknown = [name for name in source.inputs if name not in shapes]
        self.missing = [unknown_shapes_message(unknown)] if unknown else []
        if self._stored is None and any(finding.parameters for finding in self.findings):
            if self._seed is None:
                self.missing.append(_NO_WEIGHTS)
            else:
                self.notes.append(f"random weights (seed {self._seed}): the results are not the real model's")
        elif self._seed is not None:
            self.notes.append("no weights are missing, so --random-weights has no effect")
        self.notes += doubt_notes(self.findings)

    def _checked_walk(self, shapes: Mapping[str, Shape]) -> Walk:
        """Other shapes than the default are trusted only once the rules have reproduced Apple's."""
        defaults = {name: default.shape for name, default in default_shapes(self.source).items()}
        is_default = shapes == defaults
        if not is_default and self.source.recorded:
            self._raise_damage(Walk(self.source, defaults, self._stored or AbsentWeights(), is_default=True))
        weights: Weights = self._stored or (
            AbsentWeights() if self._seed is None else RandomWeights(self._seed)
        )
        walk = Walk(self.source, shapes, weights, is_default)
        try:
            self._raise_damage(walk)
        except Error as error:
            if is_default:
                raise
            given = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
            raise InvalidInput(f"{error} (with inputs {given})") from None
        return walk

    def _raise_damage(self, walk: Walk) -> None:
        findings = _needed(walk.findings, self.outputs)
        for finding in findings:
            # After a layer that is not understood, a misfit may be only its consequence.
            if isinstance(finding.error, Unsupported):
                return
            if finding.error:
                raise finding.error


def _stored_weights(path: Path | None) -> StoredWeights | None:
    if path is None:
        return None
    with blaming(path.name):
        return StoredWeights(read_file(path))


def _needed(findings: Sequence[Finding], outputs: Collection[str]) -> list[Finding]:
    """The layers that the outputs depend on. One that writes no blob steers control flow, and stays."""
    wanted, kept = set(outputs), []
    for finding in reversed(findings):
        entry = finding.entry
        if not entry.tops or wanted.intersection(entry.tops):
            wanted.update(entry.bottoms)
            kept.append(finding)
    return kept[::-1]


def _stage_notes(pipeline: Path) -> list[str]:
    return [
        f"stage {stage.relative_to(pipeline)} ({kind}) "
        + (f"is Espresso: give {stage} as the model" if is_espresso else "is not Espresso, and cannot be run")
        for stage, kind, is_espresso in folder.stages(pipeline)
    ]
