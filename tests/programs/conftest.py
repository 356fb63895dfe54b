"""Fixtures for tests of whole programs. Run them with Debian's Python:

    /usr/bin/python3 -m pytest tests/programs [-n 2] [--build DIR] [--repeat N] [--busy]

    def test_rping(pair):                  # runs once on each link
        server = pair.server.serve("rping", "-s", port=7174)
        assert "ping data" in pair.client.run("rping", "-c", "-v", "-C1", "-a", pair.server.address)
        server.finish()

`pair` is two hosts for the tcp link and one host twice for the shm links; pick links with
@pytest.mark.links("tcp"). `host` is one host, and `network.add_host()` makes any number. Programs run
unprivileged under `roi run`, on private ports, and are killed when the test ends. They can read only
what is public: `stage.add("tests/name")` gives them a file from the build, or any absolute path.
`need("tool")` skips without a tool, and with CI=true every skip fails. hosts.py has the rest.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import pytest

from conda_forge import conda_prefix
from fabric_wire import site  # noqa: F401 (fixture)
from hosts import SEARCH_PATH, Host, Network, Stage, why_no_network
from lab import lab, lab_host, profile  # noqa: F401 (fixtures)

LINKS = {
    "tcp": {"ROI_LINK": "tcp"},
    "shm": {"ROI_LINK": "shm"},
    "shm-ring": {"ROI_LINK": "shm", "ROI_DIRECT_COPY": "off"},
}


class Pair(NamedTuple):
    server: Host
    client: Host


def pytest_addoption(parser):
    parser.addoption("--build", type=Path, default=Path(__file__).parents[2] / "build",
                     help="the build directory to test")
    parser.addoption("--repeat", type=int, default=2, help="how often stock programs run in a row")
    parser.addoption("--cuts", type=int, default=24, help="how many random cuts failover must survive")
    parser.addoption("--conda-etcd", action="store_true", help="use conda-forge's etcd, not Debian's")
    parser.addoption("--busy", action="store_true", help="keep every core busy meanwhile")


def pytest_configure(config):
    config.addinivalue_line("markers", "links(*names): run on these links only")
    if config.getoption("busy") and not hasattr(config, "workerinput"):
        for cpu in os.sched_getaffinity(0):
            spinner = subprocess.Popen(["setpriv", "--pdeathsig=KILL", "taskset", "-c", str(cpu),
                                        "sh", "-c", "while :; do :; done"])
            config.add_cleanup(spinner.kill)


def pytest_generate_tests(metafunc):
    if "link" in metafunc.fixturenames:
        chosen = metafunc.definition.get_closest_marker("links")
        metafunc.parametrize("link", chosen.args if chosen else LINKS)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"No test may skip when CI=true. {report.longrepr[2]}"


@pytest.fixture(scope="session")
def stage(pytestconfig):
    build = pytestconfig.getoption("build")
    if not (build / "bin/roi").exists():
        pytest.fail(f"there is no {build}/bin/roi; run `make` first", pytrace=False)
    with closing(Stage(build)) as copy:
        yield copy


@pytest.fixture(scope="session")
def need():
    def check(*tools):
        for tool in tools:
            if not shutil.which(tool, path=SEARCH_PATH):
                pytest.skip(f"{tool} is not installed; scripts/install-deps test installs it")
    return check


@pytest.fixture(scope="session")
def need_mptcp():
    if not Path("/proc/sys/net/mptcp").exists():
        pytest.skip("this kernel has no MPTCP")


@pytest.fixture(scope="session")
def conda():
    """conda("ucx") is the prefix of conda-forge's newest build."""
    return lambda *packages: conda_prefix(*packages) or pytest.skip("micromamba is not installed")


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """What `git archive 85122ba include examples docs/fabric.md` gives. A clone may lack history."""
    directory = tmp_path_factory.mktemp("first-release")
    shutil.unpack_archive(Path(__file__).parent / "sources/roi-0.1.0.tar.gz", directory)
    return directory


@pytest.fixture
def rounds(pytestconfig):
    return range(pytestconfig.getoption("repeat"))


@pytest.fixture
def network(stage):
    if reason := why_no_network():
        pytest.skip(reason)
    with closing(Network(stage.roi)) as made:
        yield made
        # pytest shows this when the test has failed.
        for host in made.hosts:
            for process in host.processes:
                print(f"--- {host.address}: {process.name}\n{process.output[-4000:]}")


@pytest.fixture
def keep(network):
    """keep(thing) closes it when the test ends, before the network goes."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def host(network):
    return network.add_host()


@pytest.fixture
def pair(network, link):
    server = network.add_host()
    client = server if link.startswith("shm") else network.add_host()
    for end in server, client:
        end.env.update(LINKS[link])
    return Pair(server, client)


@pytest.fixture
def core(stage, host):
    """The command of a copy that lacks the optional modules."""
    optional = shutil.ignore_patterns("*-check*", "*-manager*", "*-sctp*", "*-tls*")
    for part in "bin", "lib":
        shutil.copytree(stage.directory / part, host.directory / part, ignore=optional)
    return host.directory / "bin/roi"
