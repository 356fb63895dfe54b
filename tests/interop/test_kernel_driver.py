"""Native programs on the kernel's rxe, through the kernel driver."""

import pytest

from guest import RXE
from target import connect, exchange


@pytest.mark.parametrize("suite",
                         ["clients", "connections", "queues", "vectors", "memory", "datagrams"])
def test_the_native_suite(machines, suite):
    """It skips the features that the device does not report."""
    program = machines.stage.add(f"tests/native_{suite}")
    output = machines.in_guest("env", "ROI_DRIVERS=kernel", "ROI_DEVICE=rxe0", program).finish()
    assert "[       OK ]" in output


def test_it_reaches_the_stock_libraries_under_the_preload(machines):
    target = machines.target_in_guest("rxe0", machines.stage.roi, "run")
    exchange(*connect(target, target, RXE, target.listen(RXE)), 10000)
