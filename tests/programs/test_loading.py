"""How the preloaded library stands in for the stock libibverbs."""

import re
import subprocess
from pathlib import Path

import pytest

import stacks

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


def test_fortifying_leaves_libroi_its_own_system_calls(stage, need):
    need("nm")
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only",
                                       stage.build / "lib/libroi.so"], text=True)
    assert "malloc" in imports and "__recv" not in imports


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


@pytest.mark.parametrize("name", ["libibverbs.so", "libibverbs.so.1", "/any/where/libibverbs.so.1",
                                  "wheel.libs/libibverbs-0f3a9c1d.so.1.14.59.0",
                                  "libibverbs-0f3a9c1d-77e2b410.so"])
def test_program_that_uses_dlopen_and_dlvsym(host, build, name):
    program = build("by_dlopen", (SOURCES / "by_dlopen.c").read_text(), "-ldl")
    assert host.run(program, name) == "roi0: written, success\n"


@pytest.mark.parametrize("name", ["libibverbs_enums.cpython-311-x86_64-linux-gnu.so",
                                  "libibverbs.abi3.so", "libibverbs-face.so", "libibverbs2.so",
                                  "libibverbs.so.plugin", "libibverbs.so.1.d/plugin.so"])
def test_library_with_a_like_name_is_itself(host, build, name):
    library = build(name, "int plugin;", "-shared", "-fPIC")
    host.run(build("main", r"""
        #include <dlfcn.h>
        int main(int argc, char **argv) { return !dlsym(dlopen(argv[1], RTLD_NOW), "plugin"); }
        """), library)


# It finds its plug-in by RUNPATH, and has a function of the same name as one of the plug-in's.
DEEP_HOST = r"""
    #include <dlfcn.h>
    #include <stdio.h>
    const char *whose(void) { return "the host's"; }
    int main(int argc, char **argv) {
        void *plugin = dlopen("libplugin.so", BINDING | RTLD_DEEPBIND);
        if (!plugin)
            return puts(dlerror());
        return ((int (*)(int, char **))dlsym(plugin, "run"))(argc, argv) || dlclose(plugin);
    }"""
DEEP_HOST_FLAGS = ["-rdynamic", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/private"]


@pytest.mark.parametrize("binding", ["RTLD_NOW", "RTLD_LAZY"])
@pytest.mark.parametrize("flags", ["-Wl,-z,lazy", "-fno-plt -Wl,-z,relro,-z,now"])
def test_deeply_bound_plugin_has_the_device_and_its_own_symbols(host, build, binding, flags):
    build("private/libplugin.so", r"""
        #include <dlfcn.h>
        #include <infiniband/verbs.h>
        #include <stdio.h>
        #include <unistd.h>
        typedef struct ibv_device **lister(int *);
        lister *in_table = ibv_get_device_list;
        static const char *at_start;
        static const char *first(lister *list) { return ibv_get_device_name(*list(NULL)); }
        __attribute__((constructor)) static void start(void) { at_start = first(ibv_get_device_list); }
        const char *whose(void) { return "its own"; }
        int run(void) {
            printf("%s %s %s %s %d %s\n", at_start, first(in_table),
                   first(dlsym(RTLD_DEFAULT, "ibv_get_device_list")),
                   first(dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_get_device_list")),
                   access("/sys/class/infiniband/roi0", F_OK), whose());
            return 0;
        }""", "-shared", "-fPIC", *flags.split(), "-libverbs")
    program = build("main", DEEP_HOST, f"-DBINDING={binding}", *DEEP_HOST_FLAGS)
    assert host.run(program) == "roi0 roi0 roi0 roi0 0 its own\n"


@pytest.mark.parametrize("host_flags", ["", "-libverbs", "-lrdmacm", "-pg"])
def test_deeply_bound_plugin_connects(host, build, host_flags):
    build("private/libplugin.so", (stacks.SOURCES / "threads.c").read_text(), "-shared", "-fPIC",
          "-lrdmacm", "-libverbs")
    program = build("main", DEEP_HOST, "-DBINDING=RTLD_LAZY", *DEEP_HOST_FLAGS, "-Wl,--no-as-needed",
                    *host_flags.split())
    server = host.serve(program, host.address, 7471, "server", port=7471)
    assert host.run(program, host.address, 7471, "client") == server.finish() == "done\n"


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


@pytest.mark.parametrize("form", ["lazy", "now", "plug-in", "deep plug-in"])
@pytest.mark.parametrize("soname", ["libibverbs.so.1", "libibverbs-0f3a9c1d.so.1"])
def test_newer_verb_fails(host, build, soname, form):
    versions = host.directory / "versions"
    versions.write_text("IBVERBS_1.1 { ibv_get_device_list; }; IBVERBS_1.99 { ibv_*future*; };")
    future = build(f"private/{soname}", r"""
        #define CRASH(name) void name(void) { __builtin_trap(); }
        CRASH(ibv_get_device_list) CRASH(ibv_create_future) CRASH(ibv_query_future) CRASH(ibv_future_fd)
        const char *ibv_future_str(void) { return "text"; }
        """, "-shared", "-fPIC", f"-Wl,--version-script={versions},-soname,{soname}")
    caller = r"""
        #include <dlfcn.h>
        #include <errno.h>
        #include <stdio.h>
        void *ibv_get_device_list(int *), *ibv_create_future(void);
        int ibv_query_future(void), ibv_future_fd(void);
        const char *ibv_future_str(void);
        #define FAILS(call, result) (errno = 0, (call) == (result) && errno == EOPNOTSUPP)
        int run(void) {
            int (*found)(void) = dlsym(RTLD_DEFAULT, "ibv_query_future");
            return printf("%d %d %d %d %d %s\n", !!ibv_get_device_list(NULL),
                          FAILS(ibv_create_future(), NULL), FAILS(ibv_query_future(), EOPNOTSUPP),
                          FAILS(ibv_future_fd(), -1), FAILS(found(), EOPNOTSUPP), ibv_future_str()) < 0;
        }"""
    linking = [future, f"-Wl,-rpath,{future.parent}"]
    if "plug-in" in form:
        build("private/libplugin.so", caller, "-shared", "-fPIC", *linking)
        text = DEEP_HOST if "deep" in form else DEEP_HOST.replace(" | RTLD_DEEPBIND", "")
        program = build("main", text, "-DBINDING=RTLD_NOW", *DEEP_HOST_FLAGS)
    else:
        program = build("main", caller, "-Drun=main", f"-Wl,-z,{form}", *linking)
    assert host.run(program) == "1 1 1 1 1 text\n"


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


def test_starts_that_fail_use_up_no_descriptors(host, build):
    host.run(build("retrying", r"""
        #include <infiniband/verbs.h>
        #include <stdlib.h>
        #include <unistd.h>
        static int fail_and_find_free_number(void) {
            struct ibv_device **devices = ibv_get_device_list(NULL);
            if (devices && *devices && ibv_open_device(*devices))
                _exit(2);
            int number = dup(1);
            close(number);
            return number;
        }
        int main(void) {
            setenv("ROI_PCAP", "/dev/null/capture", 1);
            int first = fail_and_find_free_number();
            return fail_and_find_free_number() != first;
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
