"""What tests of the libraries above verbs share: compiling, and roi's counters."""

import re
import subprocess
from pathlib import Path

from hosts import Stage

SOURCES = Path(__file__).parent / "sources"
COUNTING = {"ROI_LOG": "info"}


def compile_program(stage: Stage, source: str, name: str, *flags: str, compiler: str = "cc") -> Path:
    program = stage.directory / name
    if not program.exists():
        subprocess.run([compiler, "-O2", "-o", program, SOURCES / source, *flags], check=True)
        program.chmod(0o755)
    return program


def bytes_moved(output: str) -> list[int]:
    """For each process that ran with COUNTING, what went through roi in its busier direction."""
    totals = re.findall(r"totals: sent \d+ messages and (\d+) bytes, .* and (\d+) bytes", output)
    return [max(map(int, directions)) for directions in totals]
