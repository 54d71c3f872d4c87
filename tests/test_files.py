import multiprocessing
import os
import resource
import signal
import stat

import numpy as np
import pytest

import motune
from motune.files import replacing, require_writable

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def earlier(tmp_path):
    path = tmp_path / "earlier"
    path.write_bytes(b"whole")
    return path


def exit_code(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(60)
    return process.exitcode


def test_a_full_disk_while_saving_leaves_the_earlier_file_and_no_other(earlier):
    weights = np.arange(1 << 14, dtype=np.float32)
    tuned = motune.compile(lambda x: x + weights, (weights,), threads=1)

    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(motune.MotuneError, match=r"cannot write .*earlier: File too large"):
            tuned.save(earlier)

    assert exit_code(save) == 0
    assert [path.read_bytes() for path in earlier.parent.iterdir()] == [b"whole"]


def test_a_kill_leaves_the_earlier_file(earlier):
    def write():
        with replacing(earlier) as file:
            file.write(bytes(100_000))
            os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code(write) == -signal.SIGKILL
    assert earlier.read_bytes() == b"whole"


def test_a_new_file_obeys_the_umask_and_an_old_one_keeps_its_mode_and_links(earlier):
    new, link = earlier.with_name("n" * 255), earlier.with_name("link")
    link.symlink_to(earlier)
    earlier.chmod(0o600)
    before = os.umask(0o027)
    try:
        for path in (new, link):
            with replacing(path) as file:
                file.write(b"new")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (new, earlier)] == [0o640, 0o600]
    assert (link.is_symlink(), earlier.read_bytes()) == (True, b"new")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with replacing(pipe) as file:
            file.write(b"data")
        assert (reader.read(), pipe.is_fifo()) == (b"data", True)


@pytest.mark.parametrize("name", [".", "missing/file", "earlier/file", "n" * 300])
def test_a_place_that_cannot_be_written_is_known_beforehand(earlier, name):
    with pytest.raises(motune.MotuneError, match="cannot write"):
        require_writable(earlier.parent / name)
    require_writable(earlier)
    assert [path.read_bytes() for path in earlier.parent.iterdir()] == [b"whole"]
