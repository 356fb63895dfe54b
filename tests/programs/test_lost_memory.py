"""The suites of lost memory beside other allocators and hooks, and on kernels that give less."""

import re
from pathlib import Path

import pytest

from stacks import compile_program

in_both_suites = pytest.mark.parametrize("topic", ["lost_memory", "memory_races"])


@pytest.fixture
def topic():
    return "lost_memory"


@pytest.fixture
def suite(stage, host, topic):
    host.env["SUITE_ADDRESS"] = host.address
    stage.add("tests/verbs-lost_memory-plugin.so")
    return stage.add(f"tests/verbs-{topic}")


def passes(output):
    return re.search(r"\[  PASSED  \] [1-9]", output)


@pytest.mark.parametrize("allocator", ["libjemalloc.so.2", "libmimalloc.so.2",
                                       "libtcmalloc_minimal.so.4"])
def test_other_allocators(host, suite, allocator):
    library, = Path("/usr/lib").glob(f"*/{allocator}")
    assert passes(host.run(suite, "*blocks*", env={"LD_PRELOAD": str(library)}))


@in_both_suites
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("hooks", ["ucx", "open-mpi"])
def test_other_hooks_and_ours_both_see_everything(host, stage, suite, hooks, order):
    library = compile_program(stage, "memory_hooks.c", "memory_hooks.so", "-shared", "-fPIC",
                              "-libverbs")
    env = {"HOOKS": hooks} | ({"HOOKS_LATE": "1"} if order == "last" else {})
    # UCX 1.13's hook on mremap() drops the new address.
    cases = "!moved*" if hooks == "ucx" else "*"
    output = host.run("sh", "-c", f'LD_PRELOAD="$LD_PRELOAD {library}" exec {suite} "{cases}"', env=env)
    assert passes(output)
    assert int(re.findall(r"their hooks saw (\d+)", output)[-1]) > 100


@in_both_suites
@pytest.mark.parametrize("lacking", ["populate", "populate,vm,membarrier"])
def test_older_kernels(host, stage, suite, lacking):
    assert passes(host.run(compile_program(stage, "older.c", "older"), lacking, suite))


@pytest.mark.parametrize("case", ["protected*", "truncated*", "change_in*"])
def test_nothing_crashes_where_libc_cannot_be_changed(host, stage, suite, case):
    output = host.run(compile_program(stage, "older.c", "older"), "wx,poke", suite, case)
    assert passes(output) and "copied through the kernel" in output


def test_losses_are_seen_where_code_cannot_be_made_writable(host, stage, suite):
    output = host.run(compile_program(stage, "older.c", "older"), "wx", suite, "pages_that*")
    assert passes(output) and "copied through the kernel" not in output


def test_a_protected_page_is_not_said_to_be_unmapped(host, suite):
    output = host.run(suite, "write_to_a_read_only*")
    assert passes(output) and "protected against this access" in output and "unmapped" not in output
