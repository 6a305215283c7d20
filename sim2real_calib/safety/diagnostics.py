"""The servos' health and the loop's timing, a few times a second."""

import numpy as np

from sim2real_calib.arm.bus import Feedback
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.topics import Diagnostic, encode_diagnostics
from sim2real_calib.safety.monitor import name_alarms

_INTERVAL_NS = 250_000_000


class Diagnostics:
    """Sums up the cycles since the last report."""

    def __init__(self) -> None:
        self.bus_errors = 0
        self._starts_ns: list[int] = []
        self._longest_read_ns = 0
        encode_diagnostics(0, [])  # The first call compiles code, so it must not fall in a cycle.

    def update(self, start_ns: int, read_ns: int, feedback: Feedback) -> bytes | None:
        """Count one cycle, and return a DiagnosticArray when one is due."""
        self._starts_ns.append(start_ns)
        self._longest_read_ns = max(self._longest_read_ns, read_ns)
        if start_ns - self._starts_ns[0] < _INTERVAL_NS:
            return None
        periods_ms = np.diff(self._starts_ns) / 1e6
        timing = {
            "mean_period_ms": float(periods_ms.mean()),
            "longest_period_ms": float(periods_ms.max()),
            "longest_read_ms": self._longest_read_ns / 1e6,
            "bus_errors": self.bus_errors,
        }
        self._starts_ns, self._longest_read_ns = [start_ns], 0
        servos = [_servo(index, feedback) for index in range(len(JOINTS))]
        return encode_diagnostics(start_ns, [*servos, Diagnostic("loop", timing)])


def _servo(index: int, feedback: Feedback) -> Diagnostic:
    status = int(feedback.status[index])
    values = {
        "voltage_v": feedback.voltage_v[index],
        "temperature_c": feedback.temperature_c[index],
        "load": feedback.load[index],
        "alarms": status,
    }
    return Diagnostic(JOINTS[index], values, name_alarms(status) if status else "")
