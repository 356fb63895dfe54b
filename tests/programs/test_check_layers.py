"""scripts/check-layers, on small trees that break one rule each."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check-layers"
JOB = "/* Its job. */\n"


def function(name, *callees):
    """No header declares the callees, so only the object shows the calls."""
    return (JOB + "".join(f"void {callee}(void);\n" for callee in callees) +
            f"void {name}(void) {{ {''.join(f'{callee}();' for callee in callees)} }}\n")


SOUND = {
    "include/roi/driver.h": JOB + "ROI_API void roi_driver_notify(void);\n",
    "src/base/low.c": function("low"),
    "src/drivers/soft/device/port.c": function("port", "low", "roi_driver_notify"),
    "src/framework/core/object.c": function("object", "low", "sync"),
    "src/framework/objects/cq.c": function("roi_driver_notify", "object"),
    "src/framework/objects/qp.h": JOB,
    "src/framework/objects/qp.c": function("roi_qp", "object").removeprefix(JOB),
    "src/verbs/hooks/sync.c": function("sync", "roi_qp"),
}


def check(root, files):
    commands = []
    for name, text in files.items():
        source = root / name
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
    for source in root.glob("src/**/*.c"):
        command = f"cc -Isrc -o {source.relative_to(root).with_suffix('.o')} -c {source}"
        subprocess.run(command.split(), cwd=root, check=True)
        commands.append({"directory": str(root), "command": command, "file": str(source)})
    (root / "compile_commands.json").write_text(json.dumps(commands))
    (root / "scripts").mkdir()
    script = shutil.copy(SCRIPT, root / "scripts")
    done = subprocess.run(["/usr/bin/python3", script, root], capture_output=True, text=True)
    return done.returncode, done.stderr.splitlines()


def test_a_sound_tree_passes(tmp_path):
    assert check(tmp_path, SOUND) == (0, [])


FAULTS = {
    "upward call": ({"src/framework/host/a.c": function("a", "roi_qp")},
                    "src/framework/host/a.c: may not use roi_qp, which is in src/framework/objects"),
    "cycle": ({"src/cli/common/a.c": function("a", "b"), "src/cli/top/b.c": function("b", "a")},
              "src/cli/common/a.c: may not use b,"),
    "driver past its services": ({"src/drivers/soft/a.c": function("a", "roi_qp")}, "use roi_qp,"),
    "service for no driver": ({"src/link/a.c": function("a", "roi_driver_notify")}, "use roi_driver_"),
    "client past libroi": ({"src/verbs/a.c": function("a", "object")}, "may not use object,"),
    "upward include": ({"src/framework/core/a.h": JOB + '#include "framework/objects/qp.h"\n'},
                       "a.h:2: may not include src/framework/objects/qp.h"),
    "undeclared folder": ({"src/cli/new/a.c": function("a")}, "src/cli/new: is not declared"),
    "crowded folder": ({f"src/wire/a{i}.c": JOB for i in range(23)}, "src/wire: has 23 C files"),
    "no job": ({"src/wire/a.c": "int a;\n"}, "src/wire/a.c:1: does not open with a comment"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(tmp_path, fault):
    files, message = FAULTS[fault]
    status, lines = check(tmp_path, SOUND | files)
    assert status == 1 and len(lines) == 1 and message in lines[0], lines
