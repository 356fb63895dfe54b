"""Tests against the kernel's own RDMA drivers, in one guest that the whole run shares.

`make interop` runs them, and needs root. BUILD names the build directory.
"""

import os
import platform
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "programs"))

from guest import KERNEL_PEER, Machines  # noqa: E402
from hosts import IS_ROOT, Stage  # noqa: E402

BUILD = Path(os.environ.get("BUILD", Path(__file__).parents[2] / "build")).resolve()


@pytest.fixture(scope="session")
def stage():
    with closing(Stage(BUILD)) as copy:
        for program in BUILD.glob("tests/*"):
            if program.is_file() and (program.name == "target" or program.name.startswith("native")):
                copy.add(program)
        yield copy


@pytest.fixture(scope="session")
def booted(stage):
    """The name of the guest, and of the host's namespace."""
    if not IS_ROOT or platform.machine() != "x86_64":
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("the guest needs root on x86-64")
    name = f"roi-interop-{os.getpid()}"
    variables = os.environ | {"PEER_NAME": name, "PEER_FOLDER": str(stage.directory)}
    try:
        subprocess.run([KERNEL_PEER, "up"], env=variables, check=True)
        yield name
    finally:
        subprocess.run([KERNEL_PEER, "down"], env=variables, check=True)


@pytest.fixture
def machines(booted, stage):
    with closing(Machines(booted, stage)) as both:
        yield both
