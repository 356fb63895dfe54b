"""rdma-core's own Python tests, as Debian ships them in python3-pyverbs."""

import gzip
import re
from pathlib import Path

import pytest

SUITE = Path("/usr/share/doc/rdma-core/tests")
# These open a named vendor's device, or a GPU.
FOREIGN = ("test_mlx5", "test_efa", "test_cuda")
LEAST_PASSED = 130


def unpack(directory):
    directory.mkdir()
    directory.chmod(0o755)
    for source in SUITE.glob("*.py*"):
        if not source.name.startswith(FOREIGN):
            data = source.read_bytes()
            copy = directory / source.name.removesuffix(".gz")
            copy.write_bytes(gzip.decompress(data) if source.suffix == ".gz" else data)
            copy.chmod(0o644)
    return directory / "run_tests.py"


def test_rdma_core_suite(pair):
    if not (SUITE / "run_tests.py").exists():
        pytest.skip("python3-pyverbs is not installed; scripts/install-deps test installs it")
    runner = unpack(pair.server.directory / "tests")
    output = pair.server.run("/usr/bin/python3", runner, "--dev", "roi0", "-v", timeout=600)
    ran = int(re.search(r"^Ran (\d+) tests", output, re.MULTILINE)[1])
    skipped = int(re.search(r"^OK \(skipped=(\d+)\)$", output, re.MULTILINE)[1])
    print(f"{ran - skipped} passed and {skipped} were skipped")
    assert ran - skipped >= LEAST_PASSED
