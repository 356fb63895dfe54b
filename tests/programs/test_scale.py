"""Many queue pairs, many regions and many connections in a row. `make bench` has the timings."""

import resource

import pytest

from conftest import LINKS

PAIRS = 2000


@pytest.mark.links("tcp", "shm")
def test_thousands_of_queue_pairs_from_a_low_descriptor_limit(host, link, stage):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2 * PAIRS:
        pytest.skip(f"the hard limit on descriptors is below {2 * PAIRS}")
    output = host.run(stage.add("bench/scale"), "connect", PAIRS, env=LINKS[link])
    assert output == f"pairs {PAIRS}\n"


def test_many_regions(host, stage):
    assert "regions 100000\n" in host.run(stage.add("bench/scale"), "regions", 100000)


def test_connections_leave_nothing_behind(host, link, stage):
    rows = host.run(stage.add("bench/soak"), 2, env=LINKS[link]).splitlines()
    assert int(rows[-1].split()[1]) >= 160
