"""Each test that tests/README.md cites is registered and run, on the links that the page claims."""

import json
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
PAGE = (TESTS / "README.md").read_text()
CITED = sorted({(path, name)
                for path, names in re.findall(r"`([\w/]+\.(?:c|py))`: ((?:`\w+`(?:, )?)+)", PAGE)
                for name in re.findall(r"\w+", names)})
LINK_NAMES = {"TCP": "tcp", "TLS": "tls", "SCTP": "sctp", "shared memory": "shm"}
PROGRAM_PREFIXES = {"verbs": "verbs-", "native": "native_", "unit": "unit-"}
# pytest runs each of its cases, in a namespace.
NETWORK, NETWORK_RUNNER = "verbs/network.c", "programs/test_verbs_network.py"


def output_of(*command):
    return subprocess.run(command, cwd=TESTS.parent, check=True, stdout=subprocess.PIPE,
                          text=True).stdout


def claimed_links(path):
    claim = re.search(r"The tests in `verbs/` run over (.*?), but for (.*?), which need TCP\.",
                      " ".join(PAGE.split()))
    assert claim, "the page no longer says where the tests run"
    if not path.startswith("verbs/"):
        return set()
    if f"`{Path(path).name}`" in claim[2]:
        return {"tcp"}
    return {LINK_NAMES[name] for name in re.split(", | and ", claim[1])}


def cases_in(path):
    source = re.sub(r"/\*.*?\*/", "", (TESTS / path).read_text(), flags=re.DOTALL)
    return re.findall(r"\b(?:CASE|\w+_TEST|cmocka_unit_test\w*)\(\s*(\w+)", source)


def passes_filter(name, arguments):
    """A verbs program takes a pattern of tests to run, or after ! to leave out."""
    return all(fnmatchcase(name, word.lstrip("!")) != word.startswith("!") for word in arguments)


def links_run(ctests, path, name):
    suite, topic = Path(path).with_suffix("").parts[:2]
    program = PROGRAM_PREFIXES[suite] + topic
    for test in ctests:
        words = [Path(word).name for word in test.get("command", [])]
        properties = {entry["name"]: entry["value"] for entry in test["properties"]}
        if (program in words and not properties.get("DISABLED")
                and passes_filter(name, words[words.index(program) + 1:])):
            settings = dict(entry.split("=", 1) for entry in properties["ENVIRONMENT"])
            yield "tls" if "ROI_TLS_CERT" in settings else settings.get("ROI_LINK", "auto")


def collected(paths):
    """What pytest would run of these files, which share a folder."""
    return output_of(sys.executable, "-m", "pytest", "--collect-only", "-q",
                     "-m", "not (skip or xfail)", *(TESTS / path for path in paths))


def test_no_citation_escapes_these_tests():
    tables = "\n".join(line.split(" | ")[-1] for line in PAGE.splitlines() if line.startswith("|"))
    assert CITED and set(re.findall(r"`(\w+_\w+)`", tables)) == {name for _, name in CITED}


def test_cited_c_tests_run_on_the_links_claimed(pytestconfig):
    listing = output_of("ctest", "--test-dir", pytestconfig.getoption("build").resolve(),
                        "--show-only=json-v1")
    ctests = json.loads(listing)["tests"]
    for path, name in CITED:
        if path.endswith(".c"):
            assert name in cases_in(path), f"{path} does not register {name}"
        if path.endswith(".c") and path != NETWORK:
            links = set(links_run(ctests, path, name))
            assert links and links >= claimed_links(path), f"{path}: {name} runs on {links}"


@pytest.mark.parametrize("folder", ["programs", "interop"])
def test_pytest_runs_what_is_cited_of_it(folder):
    wanted = [(path, rf"{name}(\[|$)") for path, name in CITED if path.endswith(".py")]
    wanted += [(NETWORK_RUNNER, rf"\w+\[{name}\]") for path, name in CITED if path == NETWORK]
    wanted = [(path, pattern) for path, pattern in wanted if path.startswith(folder)]
    listing = collected({path for path, _ in wanted})
    assert wanted and not [(path, pattern) for path, pattern in wanted
                           if not re.search(f"{path}::{pattern}", listing, re.MULTILINE)]
