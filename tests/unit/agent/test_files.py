import gzip
import os
import resource

import pytest

from vllm_probe.agent.folder import make_launch_folder
from vllm_probe.agent.series import Rows, SeriesFile
from vllm_probe.formats import layout


@pytest.fixture
def lost():
    return []


@pytest.fixture
def file(tmp_path, lost):
    return SeriesFile(tmp_path / "records-host-1.jsonl", 100, lost.append)


def write(file, *lines):
    file.write(b"".join(line + b"\n" for line in lines), Rows.since(0, len(lines)))


def test_full_files_are_gzipped_and_read_back_in_order(file, tmp_path):
    lines = [b"%030d" % number for number in range(50)]
    for line in lines:
        write(file, line)
        file.pack()
    *packed, current = layout.series_files(tmp_path, layout.RECORDS)
    assert len(packed) == 12
    text = b"".join(gzip.decompress(path.read_bytes()) for path in packed) + current.read_bytes()
    assert text.split() == lines


def test_a_write_cut_short_leaves_only_whole_lines(file, lost):
    write(file, b"first")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9, limits[1]))
    try:
        with pytest.raises(OSError):
            write(file, b"second", b"third")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    write(file, b"fourth")
    assert (file.path.read_bytes(), lost) == (b"first\nfourth\n", [])


def test_an_unwritable_directory_gives_a_warning_and_another_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    folder, warning = make_launch_folder(tmp_path / "file", "launch")
    assert folder == tmp_path / f"vllm-probe-{os.getuid()}" / "launch"
    assert folder.is_dir()
    assert "will be lost" in warning
