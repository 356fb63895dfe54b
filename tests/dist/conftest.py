"""Tests of the ways in which roi reaches its users. `make test-dist` runs them, and needs root."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "programs"))

from hosts import Host  # noqa: E402

BUILD = Path(os.environ.get("BUILD", Path(__file__).parents[2] / "build")).resolve()


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def tarball():
    [made] = BUILD.glob("roi-*.tar.gz")
    return made


@pytest.fixture(scope="session")
def unpacked(tarball):
    """Its one top folder, in a place whose name has a space."""
    with tempfile.TemporaryDirectory(prefix="roi dist ") as directory:
        os.chmod(directory, 0o755)
        subprocess.run(["tar", "-xf", tarball, "-C", directory], check=True)
        [top] = Path(directory).iterdir()
        assert f"{top.name}.tar.gz" == tarball.name
        yield top


@pytest.fixture
def host():
    """It has only loopback, and no roi of its own."""
    with closing(Host(1, Path())) as made:
        yield made
