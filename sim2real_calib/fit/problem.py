"""An arm's logs as a least-squares problem, and the contacts that are left out of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats, runs
from sim2real_calib.estimation.optimiser import Prediction, Problem, Target
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.logs.recording import moving_average
from sim2real_calib.logs.windows import Exclusion, Window
from sim2real_calib.model.base import BaseModel, Mounting
from sim2real_calib.model.surrogate import Actuator, Candidates, Surrogate


@dataclass(frozen=True)
class ArmProblem:
    """What a fit has settled so far, besides the parameters."""

    base: BaseModel
    pool: Executor  # The threads that replay windows.
    signs: Floats
    exclusions: Sequence[Exclusion] = ()  # The stretches of the logs that do not count.
    # By log, the firmware's limit, where it is not the parameter's.
    acceleration_limits_rad_s2: Mapping[int, float] = field(default_factory=dict)
    # The windows that can be replayed, which linearised() adds.
    surrogates: Mapping[Window, Surrogate] = field(default_factory=dict)

    def linearised(self, windows: Sequence[Window], values: Values) -> Self:
        """Take the loads along these windows from MuJoCo, at these offsets and this payload."""
        mounting = Mounting(self.signs, values["offset"], values["payload"].item())
        fresh = self.pool.map(lambda window: Surrogate(self.base, mounting, window.motion), windows)
        return replace(
            self, surrogates={**self.surrogates, **dict(zip(windows, fresh, strict=True))}
        )

    def excluding(self, exclusions: Sequence[Exclusion]) -> Self:
        """Leave out these stretches, and no others."""
        return replace(self, exclusions=exclusions)

    def with_acceleration_limits(self, limits_rad_s2: Mapping[int, float]) -> Self:
        """Give these logs limits of their own, and no others."""
        return replace(self, acceleration_limits_rad_s2=limits_rad_s2)

    def least_squares(self, windows: Sequence[Window], actuator: Actuator = "full") -> Problem:
        """Return the optimiser's problem, with a target for each window."""
        limits_rad_s2 = [self.acceleration_limits_rad_s2.get(window.log) for window in windows]
        surrogates = [self.surrogates[window] for window in windows]

        def predictor(values: Values) -> Callable[[int], Prediction]:
            packed = {}
            for limit in set(limits_rad_s2):
                own = {"acceleration": np.array([limit])} if limit else {}
                packed[limit] = Candidates(values | own, actuator)
            return lambda index: surrogates[index].predict(packed[limits_rad_s2[index]])

        targets = [Target(window.counted(self.exclusions), window.period_s) for window in windows]
        return Problem(predictor, targets, self.pool, RAD_PER_TICK)

    def find_contacts(self, windows: Sequence[Window], values: Values) -> list[Exclusion]:
        """Return where the arm differs from these values as if it touched something."""
        problem = self.least_squares(windows)
        noise_rad = problem.noise(values)
        return merge(
            contact
            for window, predicted_rad in zip(windows, problem.predictions(values), strict=True)
            for contact in contacts_in(window, predicted_rad, noise_rad, values["stiffness"])
        )


@dataclass(frozen=True)
class ContactConfig:
    """What counts as a contact. Tuned on arm_a/fit and arm_a/touching."""

    averaging_s: float = 0.2
    onset_nm: float = 0.3  # A contact pushes a joint as far as this torque would,
    onset_rad: float = np.radians(1.0)  # and at least this far,
    onset_sigmas: float = 5.0  # and by this many times the residuals' noise.
    release_share: float = 0.5  # It lasts while the push is above this share of the onset.
    timing_error_s: float = 0.02  # Errors that this much mistiming explains are no contact.
    outrun_rad: float = 0.15  # Further from its goal, the firmware's profile is chaotic.
    margin_s: float = 0.3  # This much is also left out on either side.
    stall_rad: float = np.radians(5.0)  # A stall holds a joint this far from the model,
    stall_s: float = 0.5  # for this long,
    still_rad_s: float = 0.03  # at less than this speed.


CONTACT = ContactConfig()


def contacts_in(
    window: Window, predicted_rad: Floats, noise_rad: float, stiffness_nm_rad: Floats
) -> Iterator[Exclusion]:
    """Yield the stretches in which a joint stays further from its goal than the model does."""
    motion, robot, period_s = window.motion, window.robot, window.period_s
    width = max(1, round(CONTACT.averaging_s / period_s))
    measured_rad, goals_rad = motion.readings_at(motion.time_s), motion.commands_at(motion.time_s)
    pushed_rad = moving_average(np.nan_to_num(window.counted() - predicted_rad), width)
    from_goal_rad = moving_average(measured_rad - goals_rad, width)

    least_rad = max(CONTACT.onset_rad, CONTACT.onset_sigmas * noise_rad)
    onset_rad = (CONTACT.onset_nm / stiffness_nm_rad).clip(min=least_rad)
    speeds_rad_s = np.abs(np.gradient([predicted_rad, goals_rad], axis=1)).max(axis=0) / period_s
    mistimed_rad = CONTACT.timing_error_s * moving_average(speeds_rad_s, 2 * width)
    outrun_rad = moving_average(np.abs(goals_rad - predicted_rad), 4 * width) - CONTACT.outrun_rad
    excess = np.abs(pushed_rad) / (onset_rad + (mistimed_rad + outrun_rad.clip(min=0)))
    excess[pushed_rad * from_goal_rad <= 0] = 0  # Nothing pushes a joint towards its goal.

    steps_rad = np.abs(np.gradient(moving_average(measured_rad, width), axis=0))
    still = steps_rad < CONTACT.still_rad_s * period_s
    # A grasp says nothing of the arm, so the two are searched apart.
    for own in (excess * robot.is_arm, excess * robot.is_gripper):
        for rows in runs(own.max(axis=1) > CONTACT.release_share):
            if own[rows].max() > 1:
                joint = int(own[rows].max(axis=0).argmax())
                sizes_rad = np.abs(pushed_rad[rows, joint])
                stuck_s = period_s * np.sum(still[rows, joint] & (sizes_rad > CONTACT.stall_rad))
                yield Exclusion(
                    log=window.log,
                    start_s=float(motion.time_s[rows.start]) - CONTACT.margin_s,
                    end_s=float(motion.time_s[rows.stop - 1]) + CONTACT.margin_s,
                    kind="stall" if stuck_s > CONTACT.stall_s else "contact",
                    joint=robot.joint_names[joint],
                    peak_rad=float(sizes_rad.max()),
                    grasp=bool(robot.is_gripper[joint]),
                )


def merge(exclusions: Iterable[Exclusion]) -> list[Exclusion]:
    """Join those that overlap, under the name of the worst."""
    merged: list[Exclusion] = []
    for new in sorted(exclusions, key=lambda each: (each.log, each.grasp, each.start_s)):
        alike = merged and (merged[-1].log, merged[-1].grasp) == (new.log, new.grasp)
        if alike and new.start_s <= merged[-1].end_s:
            old = merged.pop()
            worst = max(old, new, key=lambda exclusion: exclusion.peak_rad)
            merged.append(replace(worst, start_s=old.start_s, end_s=max(old.end_s, new.end_s)))
        else:
            merged.append(new)
    return merged
