import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdiff.errors import PdiffError
from pdiff.files import locked, replacing

HOLD = """
import pathlib, sys
from pdiff.files import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def enter(folder):
    with locked(folder):
        return True


def test_a_lock_keeps_out_another_process_until_its_holder_dies(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(PdiffError, match="Another run is writing"):
            enter(tmp_path)
        holder.kill()
    assert enter(tmp_path)


def test_a_lock_nests_and_keeps_out_another_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with locked(tmp_path):
            assert enter(tmp_path / "inner/..")
            with pytest.raises(PdiffError, match="Another run is writing"):
                pool.submit(enter, tmp_path).result()
        assert pool.submit(enter, tmp_path).result()


def test_a_full_disk_names_the_file_and_keeps_its_content(tmp_path):
    (path := tmp_path / "model.json").write_text("old")
    with pytest.raises(OSError, match=r"No space.*model\.json'"), replacing(path) as scratch:
        scratch.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
