"""Native programs on the kernel's rxe, through the kernel driver."""

import re

from guest import RXE
from target import connect, exchange


def test_the_native_suite(machines):
    """It skips the features that the device does not report."""
    programs = sorted(machines.stage.directory.glob("tests/native*"))
    assert programs
    passed = 0
    for program in programs:
        output = machines.in_guest("env", "ROI_DRIVERS=kernel", "ROI_DEVICE=rxe0", program).finish()
        passed += len(re.findall(r"^\[ +OK \]", output, re.MULTILINE))
    assert passed >= 20


def test_it_reaches_the_stock_libraries_under_the_preload(machines):
    target = machines.target_in_guest("rxe0", machines.stage.roi, "run")
    exchange(*connect(target, target, RXE, target.listen(RXE)), 10000)
