"""How the preloaded library stands in for the stock libibverbs."""

import re
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parent / "loading"
PRELOAD = "lib/roi/libroi-verbs.so"


def public_verbs(library):
    """Each public symbol with its default version."""
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return set(re.findall(r" T (\w+@@IBVERBS_1\.\d+)$", table, re.MULTILINE))


@pytest.fixture(params=["system", "conda-forge"])
def stock_library(request, need):
    need("cc", "nm")
    if request.param == "conda-forge":
        return request.getfixturevalue("conda")("rdma-core") / "lib/libibverbs.so.1"
    return subprocess.check_output(["cc", "-print-file-name=libibverbs.so.1"], text=True).strip()


@pytest.fixture
def build(host, need):
    """Compiles C text into the host's directory."""
    def compile_text(name, text, *flags):
        need("cc")
        output = host.directory / name
        output.parent.mkdir(exist_ok=True)
        subprocess.run(["cc", "-D_GNU_SOURCE", "-o", output, "-xc", "-", "-xnone", *map(str, flags)],
                       input=text, text=True, check=True, umask=0o022)
        return output
    return compile_text


def test_every_stock_verb_is_exported_under_its_version(stage, stock_library):
    stock = public_verbs(stock_library)
    assert len(stock) > 70
    assert stock - public_verbs(stage.build / PRELOAD) == set()


def test_names_and_rates_are_the_stock_ones(host, build):
    program = build("names", r"""
        #include <infiniband/verbs.h>
        #include <stdio.h>
        int main(void) {
            for (int i = -1; i < 30; i++)
                printf("%s|%s|%s|%s|%d %d %d %d\n", ibv_node_type_str(i), ibv_port_state_str(i),
                       ibv_wc_status_str(i), i < 20 ? ibv_event_type_str(i) : "", ibv_rate_to_mult(i),
                       ibv_rate_to_mbps(i), mult_to_ibv_rate(i), mbps_to_ibv_rate(ibv_rate_to_mbps(i)));
        }""", "-libverbs")
    assert host.run(program) == host.run(program, roi=False)


@pytest.mark.parametrize("name", ["libibverbs.so", "libibverbs.so.1", "/any/where/libibverbs.so.1"])
def test_program_that_uses_dlopen_and_dlvsym(host, build, name):
    program = build("by_dlopen", (SOURCES / "by_dlopen.c").read_text(), "-ldl")
    assert host.run(program, name) == "roi0: written, success\n"


def test_dlopen_still_follows_the_runpath_of_its_caller(host, build):
    build("private/libplugin.so", "int plugin;", "-shared", "-fPIC")
    program = build("main", r"""
        #include <dlfcn.h>
        #include <stdio.h>
        int main(void) { puts(dlopen("libplugin.so", RTLD_NOW) ? "found" : dlerror()); }
        """, "-ldl", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/private")
    assert host.run(program) == "found\n"


def test_first_abi_reaches_the_device_through_the_stock_adapter(host, build):
    program = build("old", r"""
        #include <stdio.h>
        void **list(int *);
        void *open_device(void *), *alloc_pd(void *);
        const char *name(void *);
        __asm__(".symver list, ibv_get_device_list@IBVERBS_1.0;"
                ".symver open_device, ibv_open_device@IBVERBS_1.0;"
                ".symver alloc_pd, ibv_alloc_pd@IBVERBS_1.0;"
                ".symver name, ibv_get_device_name@IBVERBS_1.0");
        int main(void) {
            int count;
            void *device = list(&count)[0];
            printf("%s %d\n", name(device), alloc_pd(open_device(device)) != NULL);
        }""", "-libverbs")
    assert host.run(program) == "roi0 1\n"


def test_newer_stock_library_draws_a_warning(host, build):
    versions = host.directory / "versions"
    versions.write_text("IBVERBS_1.1 { ibv_get_device_list; }; IBVERBS_1.99 { ibv_future; };")
    future = build("libibverbs.so.1", "void ibv_get_device_list(void) {} void ibv_future(void) {}",
                   "-shared", "-fPIC", f"-Wl,--version-script={versions},-soname,libibverbs.so.1")
    program = build("main", "void *ibv_get_device_list(int *);"
                    "int main(void) { return !ibv_get_device_list(0); }", future, "-Wl,-rpath,$ORIGIN")
    assert "newer than IBVERBS_1." in host.run(program)


def test_nothing_happens_before_the_first_verb(host):
    report = ["sh", "-c", "ls /proc/$$/fd; grep -E '^(Threads|SigCgt)' /proc/$$/status"]
    assert host.run(*report) == host.run(*report, roi=False)


def test_closed_standard_streams_stay_closed(host, build):
    host.run(build("daemon", r"""
        #include <fcntl.h>
        #include <infiniband/verbs.h>
        #include <unistd.h>
        int main(void) {
            close(0);
            close(2);
            return !ibv_open_device(*ibv_get_device_list(NULL)) ||
                   fcntl(0, F_GETFD) >= 0 || fcntl(2, F_GETFD) >= 0;
        }""", "-libverbs"))


def test_failure_is_explained_and_a_probe_is_quiet(host, build):
    program = build("failing", r"""
        #include <infiniband/verbs.h>
        int main(void) {
            struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
            struct ibv_port_attr port;
            return !ibv_query_port(context, 7, &port) || ibv_create_cq(context, 1 << 30, 0, 0, 0);
        }""", "-libverbs")
    output = host.run(program)
    assert "ibv_query_port: there is no port 7" in output
    assert "ibv_create_cq" not in output
    assert "ibv_create_cq: " in host.run("--log", "info", program)
