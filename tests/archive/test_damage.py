import contextlib
import io
import json
import pickle
import random
import re
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import motune
from tests.archive.editing import edit_manifest, manifest, members, rewrite
from tests.archive.format_1 import make

SAVED = Path(make.__file__).with_name("function.motune")


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(SAVED, tmp_path / "damaged.motune"))


def refusal(path):
    with pytest.raises(motune.MotuneError, match=re.escape(path.name)) as caught:
        motune.load(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def npy(array=None, **header):
    file = io.BytesIO()
    if header:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, **header})
    else:
        np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.unlink(),
        lambda path: path.unlink() or path.mkdir(),
        lambda path: path.write_text(make.GRAPH),
        lambda path: path.write_bytes(pickle.dumps({"plan": 1})),
        lambda path: path.write_bytes(npy(make.W)),
        lambda path: rewrite(path, {"manifest.json": None}),
        lambda path: rewrite(path, {"manifest.json": '{"name": "an extension", "version": 3}'}),
        lambda path: rewrite(path, {"manifest.json": "[" * 100_000}),
        lambda path: rewrite(path, {"report.json": "{}"}),
        lambda path: rewrite(path, {"graphs/1.moir": None}),
        lambda path: rewrite(path, {"constants/0.npy": npy(make.W[:3])}),
        lambda path: rewrite(path, {"constants/0.npy": npy(make.W.astype(np.int32))}),
        lambda path: rewrite(path, {"constants/0.npy": npy(np.array([print]))}),
        lambda path: edit_manifest(path, threads=0),
        lambda path: edit_manifest(path, target="z80"),
        lambda path: edit_manifest(path, guard=True),
        lambda path: edit_manifest(path, plan=[{"kind": "colour", "key": "", "choice": "fp32"}]),
    ],
)
def test_a_foreign_or_inconsistent_file_is_one_error(path, write):
    write(path)
    assert re.search("is not a whole .motune file|cannot read", refusal(path))


def test_an_unknown_level_may_be_a_plug_ins(path):
    edit_manifest(path, plan=[{"kind": "level", "key": "", "choice": "fp3"}])
    assert re.search("there is no level 'fp3'.*load its plug-in", refusal(path))


def test_a_later_version_asks_for_an_upgrade_whatever_else_it_holds(path):
    rewrite(path, {"manifest.json": '{"format": "motune", "version": 3, "novelty": 1}'})
    assert "has format 3, and this motune reads up to 2; upgrade" in refusal(path)


def test_every_truncation_is_one_error(path):
    whole = SAVED.read_bytes()
    for length in [*range(0, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert "is not a whole" in refusal(path)


def test_a_flipped_bit_is_an_error_or_changes_nothing(path):
    whole, again, rng = SAVED.read_bytes(), path.with_name("again"), random.Random(0)
    motune.load(SAVED).save(again)
    expected, refused = again.read_bytes(), 0
    # The last bytes are the zip's directory, which no checksum covers.
    for at in rng.sample(range(len(whole)), 60) + rng.sample(range(len(whole) - 400, len(whole)), 60):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :])
        try:
            motune.load(path).save(again)
        except motune.MotuneError:
            refused += 1
        assert again.read_bytes() == expected
    assert refused > 60


def claim_a_gigabyte(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.getinfo("constants/0.npy").file_size = archive.getinfo("constants/0.npy").compress_size = 1 << 30
        archive.writestr("padding", "")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: rewrite(path, {"manifest.json": b" " * (8 << 20)}, zipfile.ZIP_DEFLATED), "is compressed"),
        (lambda path: rewrite(path, {"constants/0.npy": npy(shape=(1 << 20, 1 << 10))}), "does not hold"),
        (claim_a_gigabyte, "claims more bytes"),
    ],
)
def test_a_size_that_is_only_declared_takes_no_memory(path, write, cause):
    write(path)
    tracemalloc.start()
    try:
        assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"input": 0', '"input": 1'),
        ('"input": 3', '"input": 4'),
        ('"input": 0, "as": "array"', '"input": 0, "as": "number"'),
        ('"result": 0, "as": "array"', '"result": 0, "as": "scalar"'),
        ('"result": 0', '"result": -1'),
        ('"of_input": 1', '"of_input": 3'),
        ("numpy.sin", "os.system"),
        ('"State"', '"State): print(1) #"'),
    ],
)
def test_a_call_structure_that_contradicts_its_graph_or_names_code_is_refused(path, old, new):
    text = json.dumps(manifest(path))
    assert old in text
    rewrite(path, {"manifest.json": text.replace(old, new)})
    assert "is not a whole" in refusal(path)


def test_a_manifest_with_any_value_replaced_is_an_error_or_can_be_saved(path):
    lines, rng, survivors = members(path)["manifest.json"].decode().split("\n"), random.Random(0), []
    for at in rng.sample([at for at, line in enumerate(lines) if re.search(r'(\d|"|null|true|false),?$', line)], 60):
        value = rng.choice(["null", "-1", "7", "1.5", '"x"', "[]", "{}", "true"])
        line = re.sub(r'("[^"]*"|[-\w]+)(,?)$', rf"{value}\2", lines[at])
        rewrite(path, {"manifest.json": "\n".join([*lines[:at], line, *lines[at + 1 :]])})
        with contextlib.suppress(motune.MotuneError):
            survivors.append(motune.load(path))
    assert 0 < len(survivors) < 30
    for survivor in survivors:
        survivor.save(path)


def test_a_graph_on_its_own_cannot_name_a_file():
    with pytest.raises(motune.MotuneError, match=r"only a \.motune file has external constants"):
        motune.parse(members(SAVED)["graphs/0.moir"].decode())
