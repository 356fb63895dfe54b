"""docs/guarantees.md cites tests by name, and they must exist."""

import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_every_cited_test_exists():
    page = (TESTS.parent / "docs/guarantees.md").read_text()
    citations = re.findall(r"`([\w/]+\.(?:c|py))`: ((?:`\w+`(?:, )?)+)", page)
    missing = [(path, name) for path, names in citations for name in re.findall(r"\w+", names)
               if not re.search(rf"\b{name}\b", (TESTS / path).read_text())]
    assert citations and not missing
