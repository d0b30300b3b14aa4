"""Finding a network's files, and telling them from Core ML's other formats. Content decides, not names."""

import re
from pathlib import Path
from typing import NamedTuple

from ...core.graph import Error, InvalidInput, InvalidModel, Unsupported
from ...core.system.files import inside
from ...core.system.text import decode
from . import description, pbze
from .protobuf import read_varint

DESCRIPTION = "coremldata.bin"
_HEAD_BYTES = 1 << 16
_NET_KEY = re.compile(r'"(layers|storage|transform_params|metadata_in_weights)"\s*:')
_MAX_PIPELINE_DEPTH = 8


class Stage(NamedTuple):
    folder: Path
    type_name: str
    is_espresso: bool


def recognises(path: Path) -> bool:
    try:
        if not path.is_dir():
            return _is_net(path) or _is_source_model(path)
        return _is_model_folder(path) or len(_inner_models(path)) == 1
    except OSError:
        return False


def locate(path: Path) -> Path:
    """The `.net` file that `path` stands for, or the folder of a pipeline."""
    try:
        return _locate(path)
    except OSError as error:
        raise InvalidInput(f"cannot be read: {error.strerror}") from None


def stages(pipeline: Path, depth: int = 0) -> list[Stage]:
    """A pipeline's models in running order, with nested pipelines flattened."""
    listed: list[Stage] = []
    index = 0
    while (folder := pipeline / f"model{index}").is_dir():
        model_type = _model_type(folder)
        if model_type in description.PIPELINES and depth < _MAX_PIPELINE_DEPTH and not folder.is_symlink():
            listed += stages(folder, depth + 1)
        else:
            listed.append(Stage(folder, description.type_name(model_type), bool(_nets(folder))))
        index += 1
    return listed


def sibling(net: Path, suffix: str) -> Path | None:
    """The `.shape` or `.weights` file that belongs to a `.net` file."""
    stem = net.name.partition(".espresso")[0]
    names = (net.stem + suffix, f"{stem}.espresso{suffix}")
    return next((net.with_name(name) for name in names if net.with_name(name).is_file()), None)


def weights_file(net: Path, storage: object) -> Path | None:
    if not isinstance(storage, str) or re.search(r"[/\\\0]", storage) or storage == "..":
        raise InvalidModel(f"'storage' must name a file beside the network, but is {storage!r}")
    # A renamed set of files still names its old weights file, which may now be another network's.
    named = net.parent / storage
    try:
        return sibling(net, ".weights") or (inside(net.parent, storage) if named.is_file() else None)
    except (OSError, ValueError):
        return None


def _locate(path: Path) -> Path:
    if not path.is_dir():
        if _is_source_model(path):
            raise _not_compiled("a .mlmodel, Core ML's source format")
        return path
    if not _is_model_folder(path) and len(inner := _inner_models(path)) == 1:
        path = inner[0]
    nets = _nets(path)
    if len(nets) == 1:
        return nets[0]
    if path / "model.espresso.net" in nets:
        return path / "model.espresso.net"
    if nets:
        raise InvalidInput(f"holds several networks; name one of {', '.join(net.name for net in nets)}")
    if _is_package(path):
        raise _not_compiled("a .mlpackage, Core ML's source format")
    model_type = _model_type(path)
    if model_type == description.ML_PROGRAM or (path / "model.mil").is_file():
        raise Unsupported("this is an ML Program (model.mil), a different format from an Espresso network")
    if model_type in description.PIPELINES:
        return path
    if model_type in (0, description.NETWORK, description.CLASSIFIER, description.REGRESSOR):
        raise InvalidModel("the folder has no model.espresso.net, or that file is damaged")
    raise Unsupported(f"this model ({description.type_name(model_type)}) is not an Espresso network")


def _not_compiled(what: str) -> Error:
    return Unsupported(
        f"this is {what}, not an Espresso network; on a Mac, `xcrun coremlcompiler compile` "
        "turns a Core ML neural network (not an ML Program) into a .mlmodelc folder that lowerdeck reads"
    )


def _head(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def _model_type(folder: Path) -> int:
    return description.read_model_type(_head(folder / DESCRIPTION, 4))


def _is_net(path: Path) -> bool:
    head = _head(path, _HEAD_BYTES)
    if head.startswith(pbze.MAGIC):
        return True
    text = decode(head, "replace")
    return text.lstrip().startswith(("{", "/")) and _NET_KEY.search(text) is not None


def _is_source_model(path: Path) -> bool:
    """A protobuf that opens with a small specification version, then a description with a feature."""
    head = _head(path, 16)
    if not re.match(rb"\x08[\x01-\x1f]\x12", head):
        return False
    try:
        _, offset = read_varint(head, 3)
    except Error:
        return False
    return head[offset : offset + 1] in (b"\x0a", b"\x52", b"\xa2")


def _is_package(folder: Path) -> bool:
    return (folder / "Manifest.json").is_file() and (folder / "Data").is_dir()


def _nets(folder: Path) -> list[Path]:
    """Within a folder the usual name counts too, so that a damaged file gets its own error."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("._"))
    named = [path for path in files if path.name.endswith(".espresso.net")]
    return named or [path for path in files if path.suffix != ".shape" and _is_net(path)]


def _is_model_folder(folder: Path) -> bool:
    is_marked = any((folder / name).is_file() for name in (DESCRIPTION, "model.mil"))
    return is_marked or _is_package(folder) or bool(_nets(folder))


def _inner_models(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir() and _is_model_folder(path)]
