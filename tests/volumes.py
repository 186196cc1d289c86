"""A real, small volume, and a neighbour that fills it."""

import contextlib
import errno
import subprocess

import pytest


@contextlib.contextmanager
def small_volume(path, megabytes=20):
    path.mkdir(parents=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", path]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small volume needs root")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(volume):
    """Take every free byte. Returns the file that holds them."""
    path = volume / "model.safetensors"
    with path.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    return path
