"""`make bench`. It borrows the tests' hosts, whose modules import one another by their bare names."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/programs"))
