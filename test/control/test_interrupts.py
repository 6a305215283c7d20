import signal

import pytest

from sim2real_calib.control.interrupts import Interrupts, catch_interrupts


@pytest.mark.parametrize(
    ("second", "later_s", "insisted"),
    [(signal.SIGINT, 1.0, True), (signal.SIGINT, 0.01, False), (signal.SIGTERM, 1.0, False)],
)
def test_only_a_second_key_press_insists(second, later_s, insisted):
    interrupts = Interrupts()
    interrupts.note(signal.SIGINT, 0.0)
    interrupts.note(second, later_s)
    assert interrupts.insisted is insisted


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signals_are_noted_within_the_block_only(number):
    before = signal.getsignal(number)
    with catch_interrupts() as interrupts:
        assert not interrupts
        signal.raise_signal(number)
        assert interrupts
    assert signal.getsignal(number) == before
