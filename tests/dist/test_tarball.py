"""The tarball needs only glibc 2.28, and runs on it, and on the oldest and newest Debian."""

import json
import os
import re
import shutil
import subprocess

import pytest

GLIBC = re.compile(r"lib(c|dl|m|pthread|resolv|rt)\.so\.\d|ld-linux.*")
LINKED_IN = {"bzip2", "curl", "elfutils", "jansson", "libinih", "libisal", "liblzma", "libncurses",
             "libssl", "libusrsctp", "libzstd", "rdma-core", "zlib1g"}
THEIR_SYMBOLS = re.compile(r" (SSL_|EVP_|curl_|json_|ini_|dw(fl|arf)_|usrsctp_|crc32|newterm|inflate)")
DEBIANS = os.environ.get("SUITES", "bullseye sid").split()

# Mounts what a container has, and roi, and then becomes nobody inside.
ENTER = """root=$1 roi=$2; shift 2
for directory in proc dev sys; do mount --rbind /$directory "$root/$directory"; done
mount --bind "$roi" "$root/mnt"
exec chroot --userspec=65534:65534 "$root" "$@"
"""


def output_of(*command):
    return subprocess.check_output(command, text=True)


@pytest.fixture(scope="module")
def binaries(unpacked):
    files = [file for file in unpacked.rglob("*") if file.is_file() and not file.is_symlink()]
    found = [file for file in files if file.read_bytes().startswith(b"\x7fELF")]
    assert {file.name for file in found} >= {
        "roi", *(f"libroi-{name}.so" for name in ("verbs", "check", "manager", "link-sctp", "tls"))}
    return found


def test_it_needs_no_more_than_glibc_2_28(binaries):
    for binary in binaries:
        headers = output_of("objdump", "-p", binary)
        for library in re.findall(r"NEEDED +(\S+)", headers):
            assert GLIBC.fullmatch(library) or library == "libroi.so.1", binary
        versions = re.findall(r"GLIBC_([^\s)]+)", headers + output_of("objdump", "-T", binary))
        assert max(tuple(map(int, version.split("."))) for version in versions) <= (2, 28), binary
        for path in re.findall(r"R(?:UN)?PATH +(\S+)", headers):
            assert all(part.startswith("$ORIGIN") for part in path.split(":")), binary


def test_the_libraries_in_it_are_hidden(binaries):
    for binary in binaries:
        assert not THEIR_SYMBOLS.search(output_of("nm", "--dynamic", binary)), binary


def test_it_has_their_licences(unpacked):
    assert {file.name for file in (unpacked / "share/doc/roi/licences").iterdir()} > LINKED_IN


def make_glibc_root(build, root):
    """The very glibc that it was built against, with conda-forge's rdma-core."""
    conda = build / "dist/tools/conda"
    [sysroot] = conda.glob("*/sysroot")
    shutil.copytree(sysroot / "lib64", root / "lib64", symlinks=True)
    for pattern in "libibverbs.so*", "librdmacm.so*", "libnl-*.so*", "libgcc_s.so*":
        for library in (conda / "lib").glob(pattern):
            shutil.copy(library, root / "lib64", follow_symlinks=False)
    for directory in "bin", "proc", "dev", "sys", "mnt":
        (root / directory).mkdir()
    (root / "lib").symlink_to("lib64")
    for program in "rping", "ibv_rc_pingpong", "ibv_devices":
        shutil.copy(conda / "bin" / program, root / "bin")
    root.chmod(0o755)


def make_debian_root(suite, root):
    """It is kept. Its debootstrap directory remains only if it is unfinished."""
    if not (root / "etc").exists() or (root / "debootstrap").exists():
        shutil.rmtree(root, ignore_errors=True)
        root.parent.mkdir(exist_ok=True)
        output_of("debootstrap", "--variant=minbase", "--include=ibverbs-utils,rdmacm-utils,perftest",
                  suite, root)


class System:
    def __init__(self, host, root, unpacked):
        self.host = host
        self.roi = ["unshare", "--mount", "sh", "-ec", ENTER, "sh", root, unpacked, "/mnt/bin/roi"]
        host.user = None
        host.env |= {"PATH": "/usr/bin:/bin:/usr/sbin"}

    def run(self, *words):
        return self.host.run(*self.roi, *words, roi=False)

    def serve(self, *words, port):
        return self.host.serve(*self.roi, *words, port=port, roi=False)


@pytest.fixture(params=["glibc", *(f"debian-{suite}" for suite in DEBIANS)])
def system(request, host, build, unpacked, tmp_path):
    root = tmp_path
    if request.param == "glibc":
        make_glibc_root(build, root)
    else:
        root = build / "dist/roots" / request.param
        make_debian_root(request.param.removeprefix("debian-"), root)
    return System(host, root, unpacked)


@pytest.mark.parametrize("settings", ["--link=tcp", "--link=shm", "--check"])
def test_rping_and_top(system, settings):
    ping = "run", settings, "rping", "-a", "127.0.0.1", "-C", 3, "-V"
    server = system.serve(*ping, "-s", port=7174)
    programs = {seen["pid"]: seen["program"] for seen in json.loads(system.run("top", "--json"))}
    assert programs[server.pid] == "rping"
    assert "rdma-ping-2:" in system.run(*ping, "-c", "-v")
    server.finish()


@pytest.mark.parametrize("system", [f"debian-{suite}" for suite in DEBIANS], indirect=True)
def test_perftest(system):
    measure = "run", "ib_write_bw", "-F", "-n", 200
    server = system.serve(*measure, port=18515)
    assert re.search(r"^ 65536 +200 ", system.run(*measure, "127.0.0.1"), re.MULTILINE)
    server.finish()


def test_the_doctor_and_the_manager(system):
    system.serve("manager", port=7470).wait_for_output("master")
    report = json.loads(system.run("doctor", "--json", "--manager", "127.0.0.1"))
    sound = {finding["check"] for finding in report if finding["status"] == "ok"}
    assert sound >= {"link-tcp", "link-shm", "link-sctp", "preload", "manager"}
