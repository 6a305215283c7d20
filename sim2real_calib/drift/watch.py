"""Cuts an arm's ordinary use into logs to check, and believes only a change that lasts."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.drift.check import Check, Finding, Verdict
from sim2real_calib.errors import InputError
from sim2real_calib.logs.names import choose_arm
from sim2real_calib.logs.recording import Channel, Recording, Registers
from sim2real_calib.logs.rosbag.foreign import JointMessage
from sim2real_calib.logs.rosbag.topics import NS_PER_S

_LASTING = 3
"""A change counts once this many logs in a row have shown it."""
_REFITTED = 12
_MAX_SAMPLES = 100_000

_joint_names = lru_cache(maxsize=8)(choose_arm)


class Watch:
    """Takes an arm's messages, hands out logs, and keeps score of their checks.

    Attributes:
        registers: The servos' settings, if a bridge has published them.
        supplies_v: The voltages that it has published during the present log.
        latest: The last check.
    """

    def __init__(self, log_s: float) -> None:
        if not 10 <= log_s <= 300:
            raise InputError(f"a check needs from 10 to 300 s of motion, not {log_s:g}")
        self.registers: Registers = {}
        self.supplies_v = deque[float](maxlen=_MAX_SAMPLES)
        self._log_ns = round(log_s * NS_PER_S)
        self._samples = {
            kind: deque[tuple[int, Mapping[str, float]]](maxlen=_MAX_SAMPLES)
            for kind in ("cmd", "pos")
        }
        self._count = 0
        self.forget()

    def forget(self) -> None:
        """Drop the score, as another calibration is now current."""
        self.latest: Check | None = None
        self._streak = 0
        self._lasting: Sequence[Finding] = ()
        self._logs = deque[Recording](maxlen=_REFITTED)

    def add(self, kind: str, message: JointMessage, arrival_ns: int) -> None:
        """Take a ``cmd`` or a ``pos``. An array without names is in the order of the servos."""
        names = message.names or JOINTS
        by_name = dict(zip(names, message.positions, strict=False))
        joints = {j: by_name.get(name, np.nan) for j, name in _joint_names(names, None).items()}
        stamp_ns, samples = message.stamp_ns or arrival_ns, self._samples[kind]
        if samples and stamp_ns < samples[-1][0] - NS_PER_S:  # The clock was set back.
            samples.clear()
        samples.append((stamp_ns, joints))

    def take(self) -> Recording | None:
        """Return the motion since the last log, once there is enough of it."""
        commands, readings = self._samples.values()
        if not (commands and readings) or readings[-1][0] - readings[0][0] < self._log_ns:
            return None
        channels = {}
        for kind, samples in self._samples.items():
            time_s = np.array([stamp_ns - readings[0][0] for stamp_ns, _ in samples]) / NS_PER_S
            for joint in JOINTS:
                values = np.array([each.get(joint, np.nan) for _, each in samples])
                if np.isfinite(values).any():
                    channels[f"{joint}_{kind}"] = Channel.of_samples(time_s, values)
        self._count += 1
        supply_v = float(np.median(self.supplies_v)) if self.supplies_v else None
        held = commands[-1]
        for stream in (commands, readings, self.supplies_v):
            stream.clear()
        commands.append(held)
        return Recording(f"watched motion {self._count}", channels, (), self.registers, supply_v)

    def score(self, log: Recording, check: Check) -> Sequence[Recording]:
        """Count a log's check, and return the logs to refit from when that is due."""
        self.latest = check
        if check.verdict is Verdict.CANNOT_TELL:
            return ()
        before = {(finding.kind, finding.joint) for finding in self._lasting}
        if not (again := [each for each in check.findings if (each.kind, each.joint) in before]):
            # The change may have come partway through this log, so it is never fitted.
            self._streak, self._lasting = int(bool(check.findings)), check.findings
            self._logs.clear()
            return ()
        self._streak, self._lasting = self._streak + 1, again
        self._logs.append(log)
        # After a refit that did not win, wait for twice as much motion.
        due = self._streak > _LASTING and self._streak.bit_count() == 1
        new_zeros = any(finding.kind == "lerobot_calibration" for finding in check.findings)
        logs = [each for each in self._logs if each.registers == log.registers]
        return logs if due and len(logs) > 1 and not new_zeros else ()

    @property
    def drift(self) -> Sequence[Finding]:
        return self._lasting if self._streak >= _LASTING else ()

    @property
    def status(self) -> str:
        if self.drift:
            return " ".join(["The arm has changed.", *(finding.text for finding in self.drift)])
        if self._streak:
            return "The motion differs from the model. Waiting to see whether that lasts."
        if self.latest and self.latest.verdict is Verdict.UNCHANGED:
            return self.latest.headline
        notes = self.latest.notes if self.latest else ()
        return " ".join(["Waiting for motion that can tell.", *notes])
