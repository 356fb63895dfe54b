"""libroi as other projects meet it: its headers, symbols, examples and plug-ins."""

import json
import random
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from hosts import environment

ROOT = Path(__file__).parents[2]
HEADERS = sorted(ROOT.glob("include/roi/*.h"))
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]

PLUGIN = """
#include <roi/driver.h>
static roi_status query(roi_device *device, roi_device_attr *attr)
{
    attr->guid = 7;
    return ROI_OK;
}
static roi_status query_port(roi_device *device, roi_port_attr *attr)
{
    attr->mtu = 777;
    return ROI_OK;
}
static const roi_driver_ops ops = {sizeof(ops), .device_query = query, .port_query = query_port};
static roi_status start(const roi_driver *driver)
{
    return roi_driver_add_device(driver, "outside0", NULL);
}
const roi_driver roi_driver_plugin = {VERSION, sizeof(roi_driver), "outside", &ops, start};
"""
IBTF_VALUES = {
    "INTERFACE_VERSION": 4, "IBMF_TIMEOUT": 10, "CQ_SCHED_INVALID": 550, "CQ_NO_SCHED_GROUP": 551,
    "CQ_HID_INVALID": 552, "WC_MEM_MGT_OP_ERR": 15, "WC_MEM_WIN_BIND_ERR": 15, "CQ_HID": 8,
    "CQS_EXACT_SCHED_GROUP": 2, "CQS_SCHED_GROUP": 4, "HCA2_PORT_CHANGE": 16, "HCA2_DMA_MR": 2048,
    "IOV_USER_BUF": 8, "IOV_ALT_LKEY": 16, "MR_USER_BUF": 32768, "VA_USER_BUF": 64,
    "IPADDR_DUPLICATE": 1, "PORT_CHANGE_EVENT": 0x100000, "CLNT_REREG_EVENT": 0x200000,
    "PORT_CAP_CLNT_REREG": 32, "PORT_CHANGE_SGID": 1, "PORT_CHANGE_REREG": 64,
}


def output_of(*command, stdin=None, **variables):
    return subprocess.check_output(command, env=environment(variables), input=stdin, text=True,
                                   timeout=300)


@pytest.fixture(scope="module")
def prefix(stage, tmp_path_factory):
    """An install that every user can read."""
    directory = stage.directory / tmp_path_factory.mktemp("install").name
    output_of("cmake", "--install", stage.build, "--prefix", directory)
    output_of("chmod", "-R", "a+rX", directory)
    return directory


@pytest.fixture(scope="module")
def flags(prefix):
    package = next(prefix.rglob("roi.pc"))
    return [*shlex.split(output_of("pkg-config", "--cflags", "--libs", package)),
            f"-Wl,-rpath,{package.parents[1]}"]


@pytest.fixture(scope="module", params=["today", "0.1.0"])
def examples(request, prefix, flags, first_release):
    """A release's examples, built with its own headers, on today's library."""
    source, own_headers = ROOT, []
    if request.param != "today":
        source, own_headers = first_release, [f"-I{first_release}/include"]
    built = prefix / request.param
    built.mkdir()
    for example in source.glob("examples/*.c"):
        output_of("cc", "-Wall", "-Wextra", "-Werror", example, "-o", built / example.stem,
                  *own_headers, *flags)
    output_of("chmod", "-R", "a+rX", built)
    return built


@pytest.mark.parametrize("compiler, standard", [("gcc", "c11"), ("g++", "c++11")])
def test_each_header_compiles_alone(compiler, standard, need):
    need(compiler)
    output_of(compiler, f"-std={standard}", *STRICT, "-fsyntax-only", f"-I{ROOT}/include",
              "-x", standard[:-2], *HEADERS)


def test_no_structure_that_may_grow_ends_in_padding():
    """A member added there would not change `size`, and older programs need not have cleared it."""
    source = "".join(header.read_text() for header in HEADERS)
    sized = re.findall(r"^typedef struct (\w+) \{(?:(?!^\}).)*?\bsize_t size;", source, re.M | re.S)
    warnings = subprocess.run(["gcc", "-Wpadded", "-fsyntax-only", f"-I{ROOT}/include", "-x", "c",
                               ROOT / "include/roi/driver.h"], env=environment({"LC_ALL": "C"}),
                              capture_output=True, text=True, check=True).stderr
    padded = re.findall(r"padding struct size.*\n.*\} (\w+);", warnings)
    assert "roi_cq_attr" in sized and padded and not set(sized) & set(padded)


def test_ibtf_values_are_kept():
    checks = "".join(f'_Static_assert(ROI_{name} == {value}, "");'
                     for name, value in IBTF_VALUES.items())
    output_of("gcc", "-fsyntax-only", f"-I{ROOT}/include", "-x", "c", "-",
              stdin="#include <roi/roi.h>\n" + checks)


def test_the_ibtf_table_names_what_exists():
    declared = set(re.findall(r"\w+", "".join(header.read_text() for header in HEADERS)))
    assert set(re.findall(r"`((?:roi|ROI)_\w+)`", (ROOT / "docs/ibtf.md").read_text())) <= declared


def test_exports_are_the_declared_functions_with_a_version(stage):
    declared = {name for header in HEADERS
                for name in re.findall(r"^ROI_API [^;(]*?(roi_\w+)\(", header.read_text(), re.M)}
    rows = output_of("nm", "-D", "--defined-only", stage.build / "lib/libroi.so").splitlines()
    exported = [row.split()[2] for row in rows if row.split()[1] != "A"]
    assert all(re.fullmatch(r"roi_\w+@@ROI_[\d.]+", symbol) for symbol in exported)
    assert {symbol.split("@")[0] for symbol in exported} == declared


def test_the_first_releases_functions_keep_their_version(stage, first_release):
    declared = {name for header in first_release.glob("include/roi/*.h")
                for name in re.findall(r"^ROI_API [^;(]*?(roi_\w+)\(", header.read_text(), re.M)}
    symbols = output_of("nm", "-D", "--defined-only", stage.build / "lib/libroi.so.1")
    assert declared and declared <= set(re.findall(r"(roi_\w+)@@?ROI_1$", symbols, re.M))


def test_first_write(pair, examples):
    server = pair.server.serve(examples / "first_write", port=7471, roi=False)
    pair.client.run(examples / "first_write", pair.server.address, "hello\x1b there", roi=False)
    assert server.finish() == "The client wrote: hello? there\n"


def test_epoll_server(pair, examples):
    pair.server.serve(examples / "epoll_server", port=7472, roi=False)
    words = [[f"client{i}-word{j}" for j in range(50)] for i in range(4)]
    clients = [pair.client.start(examples / "epoll_server", pair.server.address, *own, roi=False)
               for own in words]
    for client, own in zip(clients, words):
        assert client.finish().split() == [word.upper() for word in own]


def test_block_server(pair, examples):
    text = "".join(random.Random(1).choices("abcdef", k=400_000))
    disk = pair.server.directory / "disk"
    disk.write_text(text)
    disk.chmod(0o644)
    server = pair.server.serve(examples / "block_server", disk, port=7473, roi=False)
    read = pair.client.run(examples / "block_server", pair.server.address, 4099, 300_001, roi=False)
    assert read == text[4099:4099 + 300_001]
    server.finish()


@pytest.mark.links("tcp")
def test_ddp_protocol(pair, examples):
    server = pair.server.serve(examples / "ddp_protocol", port=7474, roi=False)
    answer = pair.client.run(examples / "ddp_protocol", pair.server.address, 10_000, roi=False)
    assert answer == f"10000 squares in 3 slices add up to {sum(i * i for i in range(10_000))}\n"
    server.finish()


def assert_first_write_works(host, program):
    server = host.serve(program, port=7471, roi=False)
    host.run(program, "localhost", "by name", roi=False)
    assert "by name" in server.finish()


def build_project(source, build, *options):
    output_of("cmake", "-S", source, "-B", build, "-GNinja", *options)
    output_of("cmake", "--build", build, "--target", "first_write")
    output_of("chmod", "-R", "a+rX", build)


def test_examples_build_with_find_package(host, prefix):
    build_project(ROOT / "examples", prefix / "found", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", prefix / "found")
    assert_first_write_works(host, prefix / "found/first_write")


def devices_with(prefix, *settings):
    return subprocess.run([prefix / "bin/roi", "devices", "--json", *settings], env=environment(),
                          capture_output=True, text=True, timeout=60)


def build_plugin(path, version, flags):
    output_of("cc", "-shared", "-fPIC", "-fvisibility=hidden", f"-DVERSION={version}", "-o", path,
              "-x", "c", "-", *flags, stdin=PLUGIN)
    return path


def test_a_plugin_built_for_the_first_release_loads_by_path_or_name(prefix, flags, first_release):
    modules = next(prefix.rglob("libroi.so")).parent / "roi"
    flags = [f"-I{first_release}/include", *flags]
    plugin = build_plugin(modules / "libroi-driver-outside.so", 4, flags)
    for name in plugin, "outside":
        devices = json.loads(devices_with(prefix, "--drivers", name).stdout)
        assert [device["name"] for device in devices] == ["roi0", "outside0"]
        assert (devices[1]["driver"], devices[1]["mtu"]) == ("outside", 777)


@pytest.mark.parametrize("version", [3, 5])
def test_a_plugin_of_another_version_is_refused(prefix, flags, tmp_path, version):
    done = devices_with(prefix, "--drivers", build_plugin(tmp_path / "plugin.so", version, flags))
    assert done.returncode == 1
    assert f"version {version}" in done.stderr and "version 4" in done.stderr


@pytest.mark.parametrize("setting, value, named", [
    ("drivers", "absent", "libroi-driver-absent.so"),
    ("interface", "absent0", "absent0"),
    ("sched-groups", "a", "NAME=COUNT"),
    ("sched-groups", "a=0", "NAME=COUNT"),
    ("sched-groups", "a=1@x", "NAME=COUNT"),
    ("sched-groups", "a=1,a=2", "already"),
    ("sched-groups", "a=1@1023", "no CPU"),
    ("sched-groups", "a=1000,b=1000", "1024"),
    ("sched-groups", ",".join(f"g{i}=1" for i in range(17)), "16 groups"),
])
def test_a_bad_setting_is_explained(prefix, setting, value, named):
    done = devices_with(prefix, f"--{setting}", value)
    assert done.returncode and named in done.stderr
