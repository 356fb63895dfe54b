"""Tests against the kernel's own RDMA drivers, in one guest that the whole run shares.

`make interop` runs them, and needs root. BUILD names the build directory.
"""

import os
import platform
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "programs"))

from guest import KERNEL_PEER, Machines  # noqa: E402
from hosts import IS_ROOT, Stage  # noqa: E402

BUILD = Path(os.environ.get("BUILD", Path(__file__).parents[2] / "build")).resolve()

# siw fails a Send that it has sent in full if a FIN comes before it notes the fact. An emulated
# processor can pause that long, so each connection's first FIN is dropped, and TCP repeats it later.
LATE_FIN = """table ip late_fin {
    set seen { type inet_service . inet_service; flags dynamic; }
    chain output {
        type filter hook postrouting priority 0;
        oifname tap0 tcp flags & fin == fin tcp sport . tcp dport != @seen \\
            add @seen { tcp sport . tcp dport } drop
    }
}"""


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the cases that take minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: runs only under --thorough")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture(scope="session")
def stage():
    with closing(Stage(BUILD)) as copy:
        # The guest caches the folder, so all must be there before it boots.
        for program in (BUILD / "tests/target", BUILD / "tests/cm-suite", BUILD / "tests/two-stacks.so",
                        *BUILD.glob("tests/native_*"), *BUILD.glob("tests/verbs-*")):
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
    # The guest would outlive a run that is ended without its clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        subprocess.run([KERNEL_PEER, "up"], env=variables, check=True)
        subprocess.run([KERNEL_PEER, "host", "nft", "-f", "-"], input=LATE_FIN, text=True,
                       env=variables, check=True)
        yield name
    finally:
        subprocess.run([KERNEL_PEER, "down"], env=variables, check=True)


@pytest.fixture
def machines(booted, stage):
    with closing(Machines(booted, stage)) as both:
        yield both
