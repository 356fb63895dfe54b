"""An install serves other builds, even after it has been moved."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from hosts import environment

PROGRAM = """
#include <roi/roi.h>
#include <stdio.h>
int main(void)
{
    roi_client *client;
    char name[ROI_NAME_SIZE];
    return roi_attach(&ROI_CLIENT(.name = "user"), &client) || roi_device_name(client, 0, name) ||
           puts(name) < 0;
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(user C)
find_package(roi 0.1 REQUIRED)
add_executable(user user.c)
target_link_libraries(user roi::roi)
"""


def output_of(*command, **variables):
    return subprocess.check_output(command, env=environment(variables), text=True, timeout=120)


@pytest.fixture(scope="module")
def prefix(stage, tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", stage.build, "--prefix", directory / "first")
    return (directory / "first").rename(directory / "moved")


def test_the_command_runs_programs(prefix, need):
    need("ibv_devices")
    assert "roi0" in output_of(prefix / "bin/roi", "run", "ibv_devices")


def test_the_manuals_links_lead_to_installed_files(prefix):
    pages = list((prefix / "share/doc/roi").rglob("*.md"))
    assert len(pages) > 1
    for page in pages:
        for target in re.findall(r"\]\(([\w./-]+\.(?:md|c|svg))[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_pkg_config(prefix, tmp_path):
    package = next(prefix.rglob("roi.pc"))
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", package))
    (tmp_path / "user.c").write_text(PROGRAM)
    output_of("cc", tmp_path / "user.c", "-o", tmp_path / "user", *flags)
    assert output_of(tmp_path / "user", LD_LIBRARY_PATH=package.parents[1]) == "roi0\n"


def test_cmake_package(prefix, tmp_path):
    (tmp_path / "user.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "build")
    assert output_of(tmp_path / "build/user") == "roi0\n"


def test_every_command_has_a_man_page_and_completes(prefix, stage, need):
    need("man")
    roi, pages = prefix / "bin/roi", stage.build / "man1"
    if not pages.exists():
        pages = prefix / "pages"
        output_of(Path(__file__).parents[2] / "packaging/man-pages", stage.roi, pages)

    def complete(*words):
        script = f'. {prefix}/share/bash-completion/completions/roi; COMP_WORDS=("$@"); ' \
            'COMP_CWORD=$(($# - 1)); _roi; echo "${COMPREPLY[@]}"'
        return output_of("bash", "-c", script, "bash", roi, *words).split()

    assert {"run", "top", "doctor"} < set(complete(""))
    assert complete("top", "--on") == ["--once"]
    assert complete("run", "--link", "t") == complete("run", "--link", "=", "t") == ["tcp"]
    assert "bash" in complete("run", "--link", "tcp", "--check", "bas")
    assert "lo" in complete("devices", "--interface", "l")
    assert "ROI_PORT_RANGE" in output_of("man", "-l", pages / "roi.1")
    for command in complete(""):
        assert f"roi {command} " in output_of("man", "-l", pages / f"roi-{command}.1")
