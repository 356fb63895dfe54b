"""`roi cluster`, as a user with no privilege."""

import json
import os
import re
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest

from hosts import IS_ROOT, TIMEOUT, Machine, why_no_network
from mpi import linking_with
from stacks import compile_program

ROOT = Path(__file__).parents[2]
NOTHING = "nothing went through roi"


class User(Machine):
    def __init__(self, roi):
        super().__init__(roi)
        self.user = self.user if IS_ROOT else None
        self.env = {"TMPDIR": str(self.directory), "SHELL": "/bin/sh"}
        self.roi = roi

    def cluster(self, *words):
        return self.start(self.roi, "cluster", *words, roi=False)

    def script(self, text, *options):
        """What a script prints on node1, with nothing from roi but errors."""
        return self.cluster("--log", "error", *options, "--", "sh", "-ec", text).finish(timeout=180)


@pytest.fixture
def user(stage):
    if reason := why_no_network():
        pytest.skip(reason)
    with closing(User(stage.roi)) as made:
        yield made


def sent_by_device(output):
    summary = re.findall(r"^roi: (\S+) sent (\d+) bytes", output, re.M)
    return {name: int(count) for name, count in summary}


def test_hosts_have_their_own_names_devices_and_identities(user):
    lines = user.script("""
        for host in node1 node2 node3; do
            ssh $host 'echo $(hostname) $(id -u) $PWD $(ls /sys/class/net | grep -E "^(eth|ib)") $(
                ibv_devices | grep -o "mlx5_.") $(ls /dev/shm); touch /dev/shm/mine'
            ssh $host cat /proc/sys/kernel/random/boot_id /sys/class/infiniband/*/node_guid >>ids
        done""", "-n3", "--nics", "mlx5_0=ib0,mlx5_1=ib1").splitlines()
    uid = user.user or os.geteuid()
    assert lines == [f"node{n} {uid} {user.directory} eth0 ib0 ib1 mlx5_0 mlx5_1" for n in (1, 2, 3)]
    assert len(set((user.directory / "ids").read_text().split())) == 9


def test_ssh_and_exec_reach_a_host(user):
    assert user.script("""
        ssh -x -o BatchMode=yes -p22 me@node2 -q 'echo $(hostname)' two
        ssh 10.0.0.2 rsh localhost hostname
        echo input | ssh -n node2 cat
        echo hostname | ssh node2-rail0
        env -i $(command -v ssh) node2 ibv_devices | grep -c roi0
        roi cluster exec node2 printf '<%s>\\n' 'one word'
        ssh node2 exit 7 || echo $?
        ssh node3 true || echo $?
        ssh -L 1:a:2 node2 2>/dev/null || echo $?""").splitlines() == [
        "node2 two", "node2", "node2", "1", "<one word>", "7",
        'roi: there is no host "node3"; the cluster has node1 to node2', "255", "255"]


def test_a_remote_command_has_its_own_session_and_the_device(user):
    assert user.script("""
        ssh node2 'kill 0' || echo $?
        mkfifo out
        ssh node2 'echo started; exec sleep 1000' >out &
        { read word; kill $!; cat; } <out
        ssh node2 cat /etc/hostname 2>/dev/null || echo node2
        LD_PRELOAD=libm.so.6 ssh node2 ibv_devices | grep -c roi0
        LD_PRELOAD=libm.so.6 roi cluster exec node2 ibv_devices | grep -c roi0""").split() == [
        "255", "node2", "1", "1"]


def test_scp_reaches_a_host(user, need):
    need("scp", "/usr/lib/openssh/sftp-server")
    assert user.script("""
        echo text >file; scp -F /dev/null file node2:/dev/shm/copy
        ls /dev/shm; ssh node2 cat /dev/shm/copy""") == "text\n"


def test_clusters_differ_in_their_process_ids(user):
    """Or Open MPI, which names its files in /tmp by host and process, cannot run in two at once."""
    if not Path("/proc/sys/kernel/ns_last_pid").exists():
        pytest.skip("the kernel cannot choose process ids")
    assert len({user.script("echo $$", "-n", 1) for _ in range(3)}) > 1


def test_the_status_is_the_commands_and_silence_draws_a_warning(user):
    job = user.cluster("--", "sh", "-c", "ibv_devices; exit 3")
    assert job.wait() == 3 and NOTHING in job.output
    assert user.cluster("--", "no-such-program").wait() == 127


def test_totals_reach_the_summary_the_report_and_the_counters(user):
    job = user.cluster("--rails", 2, "--report", "report", "--", "sh", "-ec", """
        ssh node2 ib_write_bw -d roi1 -F -n 50 -s 1000 >/dev/null &
        until ssh node2 ss -Hltn sport 18515 | grep -q .; do sleep 0.01; done
        ib_write_bw -d roi1 -F -n 50 -s 1000 node2 >/dev/null
        wait $!
        cd /sys/class/infiniband
        port=$PWD/roi1/ports/1
        echo $(cat */ports/1/counters/port_xmit_data) $(ssh node2 cat $port/counters/port_rcv_data)
        until env -u LD_PRELOAD grep -q 50000 $port/hw_counters/bytes_sent; do sleep 0.05; done""")
    output = job.finish()
    assert "0 12500 12500\n" in output and NOTHING not in output
    assert sent_by_device(output) == {"roi0": 0, "roi1": 50_000}
    lines = map(json.loads, (user.directory / "report").read_text().splitlines())
    assert {line["host"]: (line["bytes_sent"], line["bytes_received"]) for line in lines
            if line["program"] == "ib_write_bw"} == {"node1": (50_000, 0), "node2": (0, 50_000)}


def test_the_real_files_are_those_of_the_hooks(user):
    user.script("""
        list='grep -rs "" /sys/devices/virtual/roi /sys/class/infiniband_verbs /sys/class/misc/rdma_cm |
                grep -v ":0000:0000:0000:0000:0000:0000:0000:0000"
            find /sys/devices/virtual/roi /sys/class/infiniband \\
                /sys/class/net/rail1/device/infiniband -type l -printf "%p %l\\n"
            cat /sys/class/infiniband/roi1/device/net/*/address'
        sh -c "$list" | sort >hooked
        env -u LD_PRELOAD sh -c "$list" | sort >real""", "--rails", 2, "--profile", "ib")
    real = (user.directory / "real").read_text()
    assert real == (user.directory / "hooked").read_text()
    assert "roi1/ports/1/lid:0x201\n" in real and "02:00:0a:00:02:01\n" in real


def test_a_cut_takes_a_link_until_it_is_mended(user):
    assert user.script("""
        states() { echo $(ssh $1 'cat /sys/class/infiniband/*/ports/1/state' | cut -c 4-); }
        roi cluster cut node2:1; states node2; states node1
        roi cluster cut node2; states node2
        roi cluster mend node2:roi0; states node2
        roi cluster mend node2:rail1; states node2
        ssh node2 rping -s -C 1 >/dev/null 2>&1 &
        until ssh node2 ss -Hltn sport 7174 | grep -q .; do sleep 0.01; done
        rping -c -a node2-rail1 -C 1 >/dev/null 2>&1
        roi cluster cut node2:2 2>/dev/null || echo $?""", "--rails", 2).splitlines() == [
        "ACTIVE DOWN", "ACTIVE ACTIVE", "DOWN DOWN", "ACTIVE DOWN", "ACTIVE ACTIVE", "2"]


def test_top_sees_all_hosts_from_inside_and_out(user, stage):
    hung = stage.add("tests/hung")
    job = user.cluster("--log", "off", "--", "sh", "-ec", f"""
        ssh node1 exec {hung} 0 in-a-cluster >one & ssh node2 exec {hung} 0 in-a-cluster >two &
        until grep -qs hung one && grep -qs hung two; do sleep 0.01; done
        roi top; echo looked; wait""")
    job.wait_for_output("looked\n")
    assert job.output.startswith("2 processes, 0 not answering")
    assert set(re.findall(r"^(node\d) +\d+ in-a-cl", job.output, re.M)) == {"node1", "node2"}
    seen = json.loads(user.run(user.roi, "top", "--json", "in-a-cluster", roi=False))
    assert {each["host"]: len(each["queue_pairs"]) for each in seen} == {"node1": 8, "node2": 8}


def members_of(namespace, name=""):
    def is_member(path):
        try:
            return os.readlink(path / "ns/net") == namespace and name in (path / "comm").read_text()
        except OSError:
            return False
    return [path for path in Path("/proc").glob("[0-9]*") if is_member(path)]


@pytest.mark.parametrize("number, status", [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 9)])
def test_a_signal_ends_it_and_nothing_stays(user, number, status):
    job = user.cluster("--", "sh", "-c", """trap 'exit 9' TERM
        ssh -f node2 'trap "" TERM HUP; readlink /proc/self/ns/net; exec sleep 1000'
        sleep 1000 & wait""")
    job.wait_for_output("]\n")
    # Held open, so that its number cannot pass to another namespace.
    with open(members_of(namespace := job.output.strip(), "roi-host")[0] / "ns/net"):
        job.signal(number)
        assert job.wait() == status
        deadline = time.monotonic() + TIMEOUT
        while members_of(namespace):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert not list(user.directory.iterdir()) and not Path("/run/roi-cluster").exists()


@pytest.mark.parametrize("restriction, advice", [
    ("echo 0 >/proc/sys/user/max_user_namespaces", "sysctl user.max_user_namespaces="),
    ("mount --bind /dev/null /proc/version", "systempaths=unconfined")])
def test_a_refusal_says_what_to_change(user, restriction, advice):
    """The restriction is made in a namespace of the test's own."""
    job = user.start("unshare", "--map-root-user", "--mount", "sh", "-ec",
                     f'{restriction}; "$0" cluster -- true', user.roi, roi=False)
    assert job.wait() == 1 and advice in job.output


@pytest.mark.parametrize("words, status, advice", [
    ("", 2, "name a command"), ("-n 0 true", 2, "-n"), ("-n 129 true", 2, "128"), ("-n", 2, "-n needs"),
    ("--rails 9 true", 2, "--rails"), ("--rails 2 --nics a true", 2, "one device"),
    ("--nics a=ib0,b=ib0 true", 2, "ib0 is taken"), ("--nics a,b,c,d,e,f,g,h,i true", 2, "more than 8"),
    ("--nics a=all true", 2, 'named "all"'), ("--nics a=ib%d true", 2, 'named "ib%d"'),
    ("cut node1", 1, "only inside"), ("-n 1 roi cluster true", 1, "already")])
def test_a_wrong_command_line_gets_advice(user, words, status, advice):
    job = user.cluster(*words.split())
    assert job.wait() == status and advice in job.output


@pytest.mark.parametrize("verb", ["exec", "cut", "mend"])
def test_a_verb_gives_help_outside_a_cluster(user, verb):
    assert f"roi cluster {verb} node2" in user.cluster(verb, "--help").finish()


def test_four_hosts_can_start_within_a_second(user):
    """Its best time counts, since every test that makes links takes one lock of the kernel's."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        start = time.monotonic()
        user.script("true", "-n", 4, "--rails", 2)
        if time.monotonic() - start < 1:
            return
        assert time.monotonic() < deadline


def test_sixty_four_hosts_reach_one_server(user):
    assert user.script("""
        ssh node64 ucmatose -c 63 -C 1 >server &
        until ssh node64 ss -Hltn sport 7471 | grep -q .; do sleep 0.01; done
        for host in $(seq 63); do ssh node$host ucmatose -s node64 -C 1 >>clients & done
        wait
        cat server clients | grep -c 'return status 0'""", "-n", 64) == "64\n"


@pytest.fixture
def mpi_check(stage, need):
    need("mpicc.openmpi", "mpirun")
    return compile_program(stage, "mpi_check.c", "open_mpi_check", compiler="mpicc.openmpi")


def documented(name):
    """The first block of the manual that starts with this comment."""
    return re.search(rf"```sh\n(#!/bin/bash\n# {name}\n.*?)```", (ROOT / "docs/ci.md").read_text(),
                     re.DOTALL)[1]


def run_the_manuals_job(user, mpi_check, *words, rail=0):
    for name in "job.sh", "cut.sh":
        (user.directory / name).write_text(documented(name).replace("cut node2:0", f"cut node2:{rail}"))
        (user.directory / name).chmod(0o755)
    (user.directory / "app").symlink_to(mpi_check)
    page = (ROOT / "docs/ci.md").read_text()
    user.env |= dict(re.findall(r"^export (OMPI_MCA_\w+)=(\S+)", page, re.M))
    output = user.cluster("-n", 4, "--nics", "mlx5_0=ib0,mlx5_1=ib1", *words).finish(timeout=180)
    assert len(set(re.findall(r"rank (\d) of 8 passed", output))) == 8
    sent = sent_by_device(output)
    assert min(sent["mlx5_0"], sent["mlx5_1"]) >= 1 << 20
    return output


def test_an_mpi_job_uses_both_rails(user, mpi_check):
    output = run_the_manuals_job(user, mpi_check, "--", "sh", "-ec", """./job.sh
        for host in 1 2 3 4; do
            ssh node$host 'cat /sys/class/infiniband/*/ports/1/counters/port_xmit_data'
        done >words""")
    words = [int(count) for count in (user.directory / "words").read_text().split()]
    assert len(words) == 8 and min(words) >= 1 << 18
    assert sum(words[1::2]) == pytest.approx(sent_by_device(output)["mlx5_1"] / 4, abs=4)


@pytest.mark.parametrize("rail", [0, 1])
def test_an_mpi_job_finishes_across_the_cut_of_a_rail(user, mpi_check, rail):
    output = run_the_manuals_job(user, mpi_check, "--failover", "on", "--", "./cut.sh", rail=rail)
    assert re.search(rf"roi: mlx5_{rail} .* 0 errors, [1-9]\d* changes of path", output)


def test_plain_mpirun_reaches_the_hosts(user, need):
    need("mpirun")
    assert sorted(user.script("mpirun --host node1,node2 hostname").split()) == ["node1", "node2"]


def test_the_newest_ucx_tells_the_rails_apart(user, stage, conda):
    prefix = conda("mpich", "ucx")
    program = compile_program(stage, "mpi_check.c", "mpich_rails_check", *linking_with(prefix))
    job = user.cluster("--rails", 2, "--", prefix / "bin/mpiexec", "-hosts", "node1,node2",
                       "-n", 2, program)
    sent = sent_by_device(job.finish(timeout=180))
    assert min(sent["roi0"], sent["roi1"]) >= 1 << 19
