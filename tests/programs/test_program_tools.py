"""A correct program stays silent under sanitizers and valgrind, when roi is built with none."""

from contextlib import closing

import pytest

from certificates import Certificates
from stacks import compile_program

PORT = 7471
FIXED_LAYOUT = ["setarch", "--addr-no-randomize"]  # older sanitizers fail under wide randomisation
VALGRIND = ["valgrind", "--quiet", "--leak-check=full", "--error-exitcode=9", "--fair-sched=yes"]

# The compiler, its flags, and what starts the program. clang links its run time into the program.
TOOLS = {
    "address": ("cc", ["-fsanitize=address"], FIXED_LAYOUT),
    "thread": ("cc", ["-fsanitize=thread"], FIXED_LAYOUT),
    "thread-clang": ("clang", ["-fsanitize=thread"], FIXED_LAYOUT),
    "valgrind": ("cc", [], VALGRIND),
}


@pytest.fixture
def command(stage, need, tool):
    compiler, flags, launcher = TOOLS[tool]
    need(compiler, launcher[0])
    return [*launcher, compile_program(stage, "threads.c", f"threads-{tool}", "-gdwarf-4", "-pthread",
                                       *flags, "-lrdmacm", "-libverbs", compiler=compiler)]


def converse(server, client, command, *more):
    served = server.serve(*command, server.address, PORT, "server", port=PORT)
    return served, client.start(*command, server.address, PORT, "client", *more)


def expect_silence(server, client, command):
    for process in converse(server, client, command):
        assert process.finish() == "done\n"


@pytest.mark.parametrize("tool", TOOLS)
def test_correct_program_draws_no_report(pair, command):
    expect_silence(*pair, command)


@pytest.mark.parametrize("tool", ["address", "thread", "valgrind"])
def test_sctp_draws_no_report(host, command):
    host.env["ROI_LINK"] = "sctp"
    expect_silence(host, host, command)


@pytest.mark.links("tcp")
@pytest.mark.parametrize("tool", ["address", "thread", "valgrind"])
def test_failover_under_tls_draws_no_report(pair, command):
    with closing(Certificates()) as certificates:
        for host, name in zip(pair, "ab"):
            host.env |= certificates.env(name) | {"ROI_FAILOVER": "on", "ROI_CRC": "on"}
        expect_silence(*pair, command)


@pytest.mark.parametrize("tool", ["thread"])
def test_the_programs_own_race_is_still_reported(host, command):
    _, client = converse(host, host, command, "racy")
    assert client.wait() != 0
    assert "data race" in client.output and "post_rounds" in client.output


def test_exit_amid_sends_draws_no_warning_from_valgrind(host, stage, need):
    need("cc", "valgrind")
    program = compile_program(stage, "hasty.c", "hasty", "-gdwarf-4", "-pthread", "-libverbs")
    host.env["ROI_LINK"] = "tcp"
    assert host.run("valgrind", "--quiet", "--fair-sched=yes", program) == ""
