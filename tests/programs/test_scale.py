"""Many queue pairs, many regions and many connections in a row. `make bench` has the timings."""

import pytest

from conftest import LINKS

LIMITS = "prlimit", "--nofile=1024:1024", "--as=1000000000"
# The queues have a depth of 2. The slack is for tables that have just doubled, and for the allocator.
MOST_KIB, QUEUES_KIB, SLACK_KIB = 2, 0.4, 0.2


@pytest.fixture
def unsanitized(stage):
    if stage.roi.name == "sanitized-roi":
        pytest.skip("a sanitizer takes memory and address space of its own")


def add_pairs(host, stage, link, how, count):
    printed = host.run(*LIMITS, stage.add("bench/setup"), how, count, env=LINKS[link])
    return {name: float(value) for name, value in map(str.split, printed.splitlines())}


@pytest.mark.links("tcp", "shm")
def test_thousands_of_queue_pairs_under_low_limits(host, link, stage, unsanitized):
    output = host.run(*LIMITS, stage.add("bench/scale"), "connect", 2000, env=LINKS[link])
    assert output == "pairs 2000\n"


@pytest.mark.links("tcp", "shm")
def test_thousands_of_connections_under_low_limits(host, link, stage, unsanitized):
    assert "cpu_us" in add_pairs(host, stage, link, "cm", 3000)


@pytest.mark.links("tcp")
def test_an_idle_queue_pair_is_small(host, link, stage, unsanitized):
    figures = add_pairs(host, stage, link, "hand", 20000)
    assert figures["memory_kib"] <= MOST_KIB + QUEUES_KIB + SLACK_KIB


def test_many_regions(host, stage):
    assert "regions 100000\n" in host.run(stage.add("bench/scale"), "regions", 100000)


def test_connections_leave_nothing_behind(host, link, stage):
    rows = host.run(stage.add("bench/soak"), 2, env=LINKS[link]).splitlines()
    assert int(rows[-1].split()[1]) >= 160
