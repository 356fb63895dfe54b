"""Each other way of getting roi runs a stock client and server, outside the checkout."""

import os
import re
import shutil
import subprocess
import textwrap
from pathlib import Path

SOURCE = Path(__file__).parents[2]
FETCHING_PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(user C)
include(FetchContent)
FetchContent_Declare(roi GIT_REPOSITORY {url} GIT_TAG main)
FetchContent_MakeAvailable(roi)
add_executable(first_write ${{roi_SOURCE_DIR}}/examples/first_write.c)
target_link_libraries(first_write roi::roi)
"""
NO_MODULES = [*(f"-DROI_{name}_INCLUDE=" for name in ("curl", "dw", "inih", "usrsctp", "ncurses")),
              "-DCMAKE_DISABLE_FIND_PACKAGE_OpenSSL=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON"]


def run(*command, **options):
    subprocess.run(command, check=True, umask=0o022, **options)


def assert_runs_rping(host, roi):
    ping = roi, "run", "rping", "-a", "127.0.0.1", "-C", 3, "-V"
    server = host.serve(*ping, "-s", port=7174, roi=False)
    assert "rdma-ping-2:" in host.run(*ping, "-c", "-v", roi=False)
    server.finish()


def test_an_install(host, build):
    run("cmake", "--install", build, "--prefix", host.directory / "prefix")
    assert_runs_rping(host, host.directory / "prefix/bin/roi")


def test_the_deb(host, build, tmp_path):
    """`make test-minimal` has apt install it."""
    run("cpack", "-B", tmp_path, cwd=build)
    run("dpkg-deb", "--extract", next(tmp_path.glob("roi_*.deb")), host.directory / "root")
    assert_runs_rping(host, host.directory / "root/usr/bin/roi")


def test_a_project_that_fetches_roi_with_only_the_cores_libraries(host, tmp_path):
    origin, built = tmp_path / "origin", host.directory / "build"
    for directory in "cmake", "examples", "include", "src":
        shutil.copytree(SOURCE / directory, origin / directory)
    for file in "CMakeLists.txt", "LICENSE":
        shutil.copy(SOURCE / file, origin)
    git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ["init", "-b", "main"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "roi"]:
        run(*git, *command)
    (tmp_path / "CMakeLists.txt").write_text(FETCHING_PROJECT.format(url=origin.as_uri()))
    run("cmake", "-S", tmp_path, "-B", built, "-GNinja", *NO_MODULES)
    run("cmake", "--build", built)

    assert_runs_rping(host, built / "_deps/roi-build/bin/roi")
    server = host.serve(built / "first_write", port=7471, roi=False)
    host.run(built / "first_write", "localhost", "by name", roi=False)
    assert "by name" in server.finish()


def test_the_action(host, tarball, tmp_path):
    """Its step, with the variables that a runner would set."""
    step = textwrap.dedent(re.search(r"run: \|\n(.*)", (SOURCE / "action.yml").read_text(), re.S)[1])
    run("bash", "-ec", step, env=os.environ | {
        "GITHUB_ACTION_PATH": SOURCE, "GITHUB_PATH": tmp_path / "path", "RUNNER_TEMP": host.directory,
        "TARBALL": tarball})
    assert_runs_rping(host, Path((tmp_path / "path").read_text().strip(), "roi"))


def test_actionlint_accepts_it(tmp_path):
    run("micromamba", "create", "-q", "-y", "-p", tmp_path / "conda", "-c", "conda-forge", "actionlint")
    run(tmp_path / "conda/bin/actionlint", ".github/workflows/action.yml", cwd=SOURCE)
