"""A Ceph cluster of a monitor and two OSDs, which speak only RDMA and each keep a copy."""

import random
import uuid

import pytest

from stacks import COUNTING, bytes_moved

MONITOR_PORT = 3300
SIZE = 9_000_001

pytestmark = [pytest.mark.program, pytest.mark.slow, pytest.mark.links("tcp", "shm")]

CONFIGURATION = """[global]
ms_type = async+rdma
fsid = {fsid}
mon_host = v2:{monitor}:{port}
public_network = 192.0.2.0/24
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
osd_pool_default_size = 2
osd_crush_chooseleaf_type = 0
osd_objectstore = memstore
run_dir = {directory}
crash_dir = {directory}
log_file = {directory}/$name.log
mon_cluster_log_file = {directory}/cluster.log
mon_data = {directory}/$name
osd_data = {directory}/$name
"""


def test_ceph(network, link, need):
    need("ceph", "ceph-mon", "ceph-osd", "monmaptool", "rados")
    monitor, *stores, client = hosts = ([network.add_host()] * 4 if link == "shm"
                                        else [network.add_host() for _ in range(4)])
    fsid = uuid.uuid4()
    for host in hosts:
        path = host.directory / "ceph.conf"
        path.write_text(CONFIGURATION.format(fsid=fsid, monitor=monitor.address, port=MONITOR_PORT,
                                             directory=host.directory))
        path.chmod(0o644)
        host.env.update(CEPH_CONF=str(path), ROI_LINK=link)

    monitor.run("monmaptool", "--create", "--fsid", str(fsid), "--addv", "a",
                f"[v2:{monitor.address}:{MONITOR_PORT}]", "map")
    monitor.run("ceph-mon", "--mkfs", "-i", "a", "--monmap", "map")
    monitor.serve("ceph-mon", "-f", "-i", "a", port=MONITOR_PORT)
    for number, host in enumerate(stores):
        name = uuid.uuid4()
        client.run("ceph", "osd", "new", name, number)
        host.run("mkdir", f"osd.{number}")
        host.run("ceph-osd", "--mkfs", "-i", number, "--osd-uuid", name)
        host.start("ceph-osd", "-f", "-i", number)
    client.run("ceph", "osd", "pool", "create", "pool", 8)

    content = random.Random(1).randbytes(SIZE)
    (client.directory / "original").write_bytes(content)
    (client.directory / "original").chmod(0o644)
    for words in ["put", "object", "original"], ["get", "object", "copy"]:
        output = client.run("rados", "-p", "pool", *words, env=COUNTING, timeout=180)
        assert max(bytes_moved(output)) >= SIZE
    are_equal = (client.directory / "copy").read_bytes() == content
    assert are_equal
