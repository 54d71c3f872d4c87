"""The on-disk cache of compiled kernels."""

import multiprocessing
import os

import pytest

from motune.backends.llvm import object_cache


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The texts that reached the compiler, which is replaced by one that returns its input."""
    texts = []
    monkeypatch.setattr(object_cache, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(object_cache, "object_code", lambda text: texts.append(text) or text.encode())
    return texts


def cached(text):
    return object_cache.cached_object_code(text, lambda: text)


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_kernel_is_compiled_once_per_compiler(compiled, monkeypatch):
    assert [cached(text) for text in "aba"] == [b"a", b"b", b"a"]
    monkeypatch.setattr(object_cache, "COMPILER", "another LLVM")
    cached("a")
    assert compiled == ["a", "b", "a"]


@pytest.mark.parametrize("damage", [lambda entry: entry[:-1], lambda entry: b"", lambda entry: entry[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(compiled, tmp_path, damage):
    cached("kernel")
    (entry,) = entries(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("kernel") == cached("kernel") == b"kernel"
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_is_no_error(compiled, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert cached("kernel") == b"kernel"


def test_concurrent_processes_keep_it_sound_and_bounded(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(object_cache, "FOLDER_BYTES", 1000)

    def churn():
        texts = [f"{number:400}" for number in range(1500)]
        os._exit(any(cached(text) != text.encode() for text in texts))

    writers = [multiprocessing.get_context("fork").Process(target=churn) for _ in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert 256 * 500 < sum(path.stat().st_size for path in entries(tmp_path)) < 256 * 1100


def test_a_user_with_no_home_folder_compiles_without_the_cache(tmp_path, monkeypatch):
    def nobody(uid):
        raise KeyError(uid)

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("pwd.getpwuid", nobody)
    monkeypatch.setattr(object_cache, "object_code", str.encode)
    assert (cached("kernel"), entries(tmp_path)) == (b"kernel", [])
