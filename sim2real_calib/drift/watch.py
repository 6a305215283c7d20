"""Cuts an arm's ordinary use into logs to check, and reports only a change that lasts."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.drift.check import Check, DriftFinding, Verdict
from sim2real_calib.errors import InputError
from sim2real_calib.logs.conventions import choose_arm
from sim2real_calib.logs.recording import Channel, Recording, Registers
from sim2real_calib.logs.rosbag.foreign import JointMessage
from sim2real_calib.logs.rosbag.topics import NS_PER_S


@dataclass(frozen=True)
class WatchConfig:
    """How an arm in use is watched. Tuned by judgement."""

    log_range_s: tuple[float, float] = (10, 300)  # The motion that one check may be given.
    lasting_checks: int = 3  # A change counts once this many logs in a row have shown it.
    most_refitted_logs: int = 12
    most_samples: int = 100_000  # Of each topic, which bounds the memory if one falls silent.
    clock_reset_ns: int = (
        NS_PER_S  # A stamp this far in the past means that the clock was set back.
    )


WATCH = WatchConfig()

_joint_names = lru_cache(maxsize=8)(choose_arm)


class Watch:
    """Takes an arm's messages, hands out logs, and counts how long a change persists.

    Attributes:
        registers: The servos' settings, if a bridge has published them.
        supplies_v: The voltages that it has published during the present log.
        latest: The last check.
    """

    def __init__(self, log_s: float) -> None:
        least_s, most_s = WATCH.log_range_s
        if not least_s <= log_s <= most_s:
            raise InputError(f"a check needs from {least_s} to {most_s} s of motion, not {log_s:g}")
        self.registers: Registers = {}
        self.supplies_v = deque[float](maxlen=WATCH.most_samples)
        self._log_ns = round(log_s * NS_PER_S)
        self._samples = {
            kind: deque[tuple[int, Mapping[str, float]]](maxlen=WATCH.most_samples)
            for kind in ("cmd", "pos")
        }
        self._count = 0
        self.forget()

    def forget(self) -> None:
        """Drop the checks so far, as another calibration is now current."""
        self.latest: Check | None = None
        self._streak, self._next_refit = 0, WATCH.lasting_checks + 1
        self._lasting: Sequence[DriftFinding] = ()
        self._logs = deque[Recording](maxlen=WATCH.most_refitted_logs)

    def add(self, kind: str, message: JointMessage, arrival_ns: int) -> None:
        """Take a ``cmd`` or a ``pos``. An array without names is in the order of the servos."""
        names = message.names or JOINTS
        by_name = dict(zip(names, message.positions, strict=False))
        joints = {j: by_name.get(name, np.nan) for j, name in _joint_names(names, None).items()}
        stamp_ns, samples = message.stamp_ns or arrival_ns, self._samples[kind]
        if samples and stamp_ns < samples[-1][0] - WATCH.clock_reset_ns:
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
            self._next_refit = WATCH.lasting_checks + 1
            self._logs.clear()
            return ()
        self._streak, self._lasting = self._streak + 1, again
        self._logs.append(log)
        if due := self._streak >= self._next_refit:
            self._next_refit *= 2  # If this refit is no better, wait for twice as much motion.
        new_zeros = any(finding.kind == "lerobot_calibration" for finding in check.findings)
        logs = [each for each in self._logs if each.registers == log.registers]
        return logs if due and len(logs) > 1 and not new_zeros else ()

    @property
    def drift(self) -> Sequence[DriftFinding]:
        return self._lasting if self._streak >= WATCH.lasting_checks else ()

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
