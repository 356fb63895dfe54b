"""roi on the host against the kernel's siw in the guest."""

import re

import pytest

from guest import HOST, SIW, ports
from iwarp import CRC, REPLY
from target import Done, Op, Status, connect, exchange

PROFILES = ["roce", "iwarp"]


def perftest(name):
    command = [name, "-R", "-F", "-n", 100, "-s", 16384]
    return command, [*command, "{}"], r"^ 16384 +100 "


RPING = ["rping", "-C", 5, "-S", 9000, "-V", "-v", "-a", "{}"]
# The server's command, the client's, and what the client prints. {} is the server's address.
PROGRAMS = {
    "rping": ([*RPING, "-s"], [*RPING, "-c"], "rdma-ping-4:"),
    "ucmatose": (["ucmatose", "-b", "{}"], ["ucmatose", "-s", "{}"], "return status 0"),
    "rdma_client": (["rdma_server", "-s", "{}"], ["rdma_client", "-s", "{}"], "rdma_client: end 0"),
    "ib_send_bw": perftest("ib_send_bw"),
    "ib_write_bw": perftest("ib_write_bw"),
    "ib_read_bw": perftest("ib_read_bw"),
}
# perftest paces its Sends only on an iWARP device, and siw ends a connection that lacks a receive.
RUNS = [(name, profile) for name in PROGRAMS for profile in PROFILES
        if (name, profile) != ("ib_send_bw", "roce")]


def crc_choices(tap):
    return {bool(frame[frame.index(REPLY) + 16] & CRC) for frame in tap.take() if REPLY in frame}


@pytest.mark.parametrize("crc", ["on", "off"])
@pytest.mark.parametrize("role", ["client", "server"])
@pytest.mark.parametrize("name, profile", RUNS)
def test_stock_program(machines, name, profile, role, crc):
    *commands, result = PROGRAMS[name]
    port, address, tap = next(ports), SIW if role == "client" else HOST, machines.tap()
    serve, call = ([str(word).format(address) for word in (*command, "-p", port)]
                   for command in commands)
    settings = ["--profile", profile, "--crc", crc]
    if role == "client":
        server = machines.serve_in_guest(*serve, port=port)
        client = machines.on_host(*settings, *call)
    else:
        server = machines.serve_on_host(*settings, *serve, port=port)
        client = machines.in_guest(*call)
    assert re.search(result, client.finish(), re.MULTILINE)
    server.finish()
    assert crc_choices(tap) == {crc == "on"}


@pytest.mark.parametrize("profile", PROFILES)
def test_a_bad_key_is_reported_in_both_directions(machines, profile):
    roi, siw = machines.target_on_host(profile=profile), machines.target_in_guest("siw0")
    port = roi.listen(HOST)
    machines.in_guest("dmesg", "--clear").finish()
    for roi_errs in True, False:
        for opcode in Op.WRITE, Op.READ:
            siw_end, roi_end = connect(siw, roi, HOST, port)
            exchange(siw_end, roi_end, 5000)
            near, far = (roi_end, siw_end) if roi_errs else (siw_end, roi_end)
            region = far.target.region(100)
            buffer = near.target.buffer(b"x" * 100)
            key = region.key ^ 0x100
            status = near.run(opcode, buffer, key, region.address)
            assert roi_end.wait_ended() != Status.OK
            assert ("invalid STag" if roi_errs else f"{key:#x}") in roi_end.describe().cause
            siw_end.wait_ended()
            # A Write has completed once TCP has it.
            if opcode == Op.READ:
                assert status == Done.REMOTE_ACCESS if roi_errs else status != Done.OK
            for target in roi, siw:
                target.check_memory()
    assert machines.in_guest("dmesg").finish().count("siw: got TERMINATE") == 2


def test_roi_runs_beside_a_kernel_device(machines):
    """In the guest it hides siw0 and rxe0, and serves a client that is on siw0."""
    roi = [machines.stage.roi, "run"]
    assert re.findall(r"hca_id:\s+(\w+)", machines.in_guest(*roi, "ibv_devinfo").finish()) == ["roi0"]
    rping = ["rping", "-C", 3, "-V", "-v", "-a", SIW]
    for launcher in roi, []:
        port = next(ports)
        server = machines.serve_in_guest(*roi, *rping, "-s", "-p", port, port=port)
        assert "rdma-ping-2:" in machines.in_guest(*launcher, *rping, "-c", "-p", port).finish()
        server.finish()
