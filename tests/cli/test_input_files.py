"""Tensor files as people have them, and as nobody should."""

import io
import json
import pickle
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest

from support.tools import command
from support.tosa_graphs import GraphBuilder

VALUES = np.array([[1, -2, 3], [4, 5, -6]])
TEXT = json.dumps({"type": "int16", "data": VALUES.tolist()}, indent=1)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def archive(entries, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as file:
        for name, content in entries.items():
            file.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    def run_identity(content, dtype="i16", prefix="", shape=(2, 3)):
        g = GraphBuilder()
        g.output(g.op("IDENTITY", g.input((2, 3), dtype, "x=é")))
        for tensor in g.block["tensors"]:
            tensor["shape"] = shape
        path = tmp_path / "my entrée=1.dat"
        path.write_bytes(content)
        model = g.save(tmp_path / "le modèle.txt")
        return command(
            capsys, monkeypatch, "run", model, f"--inputs={prefix}{path}", "--target=numpy", "--json"
        )

    return run_identity


def values(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)["outputs"][0]["values"]


SAME = {
    "big-endian": npy(VALUES.astype(">i2")),
    "fortran": npy(np.asfortranarray(VALUES.astype(">i8"))),
    "floats": npy(VALUES.astype(float)[None]),
    "npz": archive({"x=é.npy": npy(np.asfortranarray(VALUES)), "__MACOSX/._x": b"", "folder/": b""}),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be": TEXT.encode("utf-16-be"),
    "crlf-comments": ("// mine\n" + TEXT.replace("\n}", ", /* end */\n}")).replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("form", SAME)
@pytest.mark.parametrize("prefix", ["", "x=é="])
def test_every_form_gives_the_same_values(run, form, prefix):
    assert values(run(SAME[form], prefix=prefix)) == VALUES.tolist()


def test_big_endian_doubles_are_rounded_like_others(run):
    assert values(run(npy((VALUES / 3).astype(">f8")), "f32")) == np.float32(VALUES / 3).tolist()


def test_small_floats_come_in_every_way_that_they_are_stored(run):
    e5m2 = VALUES.astype(ml_dtypes.float8_e5m2)
    for content in (npy(e5m2), npy(e5m2.view(np.uint8)), TEXT.replace("int16", "float8_e5m2").encode()):
        assert values(run(content, "f8e5m2")) == VALUES.tolist()
    assert values(run(npy(VALUES.astype(ml_dtypes.bfloat16)), "bf16")) == VALUES.tolist()


def test_a_file_without_a_name_settles_an_open_shape(run):
    assert values(run(npy(VALUES), shape=(-1, 3))) == VALUES.tolist()


REFUSED = {
    "has no input 'y'; its inputs are 'x=é'": archive({"y.npy": npy(VALUES)}),
    "40000 (int64), which does not fit its type, i16": npy(VALUES * 10000),
    "0.5 (float64), which does not fit": npy(VALUES / 2),
    "holds complex128": npy(VALUES * 1j),
    "-2, which does not fit its stated type, uint8": TEXT.replace("int16", "uint8").encode(),
    "the type 'object' is none of": TEXT.replace("int16", "object").encode(),
    "the key 'shape' is unknown": TEXT.replace("type", "shape").encode(),
    "holds '4', which is not a number": TEXT.replace("4", '"4"').encode(),
    "more than 64 bits": TEXT.replace("4", "9" * 30).encode(),
    "inhomogeneous": TEXT.replace("4,", "").encode(),
    "nested too deeply": b'{"data":' + b"[" * 100_000,
    "but 47 bytes of data follow": npy(VALUES)[:-1],
    "int64[2000000000, 3], but": npy(VALUES).replace(b"(2, 3), }" + b" " * 9, b"(2000000000, 3), }"),
    "is not an .npy array": archive({"archive/data.pkl": pickle.dumps(1)}),
    "is stored twice": archive({"x": npy(VALUES), "x.npy": npy(VALUES)}),
    "compressed in a way": archive({"x.npy": npy(VALUES)}, zipfile.ZIP_BZIP2),
    "not an .npz": pickle.dumps(VALUES),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(run, cause):
    outcome = run(REFUSED[cause])
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err


def test_nothing_is_unpickled(run, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    for content in (npy(np.array([Trap()])), archive({"x.npy": npy(np.array([Trap()]))})):
        assert "pickled" in run(content).err
    assert not (tmp_path / "sprung").exists()


def test_an_archive_is_not_unpacked_past_the_limit_even_if_it_lies(run, monkeypatch):
    monkeypatch.setenv("LOWERDECK_MAX_UNPACKED_BYTES", "1M")
    stored = npy(np.zeros(20 << 20, np.int8))
    honest = archive({"x.npy": stored})
    lying = honest.replace(len(stored).to_bytes(4, "little"), (200).to_bytes(4, "little"))
    run(b"")
    tracemalloc.start()
    try:
        assert "LOWERDECK_MAX_UNPACKED_BYTES" in run(honest).err
        assert "CRC" in run(lying).err
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()
