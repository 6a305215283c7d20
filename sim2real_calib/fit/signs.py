"""Decides which joints are reversed, by the trace that gravity leaves in the tracking error.

Commands and readings share one frame, so nothing else in the motion depends on a sign. Averaged
over half a second, a servo's error is its load divided by its stiffness, plus lag and friction. A
regression of that form weighs every combination of signs. If it doubts LeRobot's, whole fits
decide.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import product

import numpy as np

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats, block_means
from sim2real_calib.errors import InputError
from sim2real_calib.fit.full_model import first_sample, fit_full
from sim2real_calib.fit.prior import ArmPrior
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.logs.windows import Window, duration_s
from sim2real_calib.model.base import BaseModel, Mounting, loads_along


@dataclass(frozen=True)
class SignConfig:
    """How signs are weighed. Tuned on arm_a/fit and arm_a/touching, unless marked."""

    prior_log_odds: float = 2.0  # Against each reversal: an arm built as shown has none.
    decisive_log_odds: float = 4.6  # Derived: odds of 100 to 1.
    aligned_log_odds: float = 20.0  # What is reported for a sign that `align` measured.
    # A whole fit's residuals count as one sample in this time, and as no more than this many.
    fit_independent_s: float = 3.0
    fit_max_samples: int = 40

    # The regression:
    step_s: float = 0.05
    block_steps: int = 10  # It fits means over this many steps.
    independent_s: float = 1.5
    max_samples: int = 100
    moving_rad_s: float = 0.02
    fresh_s: float = 1.0  # After this long at rest, a joint can be anywhere within its friction.
    stiffnesses_nm_rad: tuple[float, ...] = tuple(np.geomspace(2, 45, 12))
    load_friction: float = 0.2  # The usual share of the load that adds to the friction.
    first_error_rad: float = 0.01  # The residuals' size before the first reweighting.
    model_error_rad: float = 0.001  # No residual is trusted to be smaller.
    # The prior standard deviations of its coefficients:
    offset_rad: float = 0.25
    payload_kg: float = 0.05
    load_share: float = 0.15
    bias_rad: float = 0.001
    motion_terms: float = 0.05


SIGNS = SignConfig()


@dataclass(frozen=True)
class Signs:
    """Each joint's sign, and the log odds of it against its opposite. Zero means no evidence."""

    values: Floats
    log_odds: Floats

    @property
    def identified(self) -> list[bool]:
        return [bool(odds > SIGNS.decisive_log_odds) for odds in self.log_odds]


def find_signs(
    prior: ArmPrior, windows: Sequence[Window], sample: Sequence[Window], pool: Executor
) -> Signs:
    """Return the alignment's signs, or LeRobot's but for those that the motion shows reversed."""
    robot = prior.base.robot
    loaded, count = robot.gravity_loaded, len(robot.joints)
    expected = prior.alignment.signs if prior.alignment else np.ones(count)
    flips = np.zeros((2 ** len(loaded), count), bool)
    flips[:, loaded] = list(product((False, True), repeat=len(loaded)))
    hypotheses = np.where(flips, -expected, expected)
    log_prior = -SIGNS.prior_log_odds * flips.sum(axis=1)
    evidence = _regression_evidence(prior.base, windows, hypotheses)
    ranked = np.argsort(-(evidence + log_prior))
    if ranked[0] != 0:
        # A table that pushes up looks to the regression like reversed gravity. So whole fits decide
        # between LeRobot's signs, the two favourites and the mirror image of the first.
        tried = sorted({0, *ranked[:2], len(flips) - 1 - ranked[0]})
        evidence -= evidence.max()
        evidence[tried] = _fit_evidence(prior, hypotheses[tried], windows, sample, pool)

    signs, log_odds, log_posterior = expected.copy(), np.zeros(count), evidence + log_prior
    for joint in loaded:
        kept = np.logaddexp.reduce(log_posterior[~flips[:, joint]])
        flipped = np.logaddexp.reduce(log_posterior[flips[:, joint]])
        if flipped - kept > SIGNS.decisive_log_odds:
            signs[joint], log_odds[joint] = -expected[joint], flipped - kept
        else:
            log_odds[joint] = np.round(kept - flipped - SIGNS.prior_log_odds, 6)
    if not prior.alignment:
        return Signs(signs, log_odds)
    if disputed := robot.names_of(signs != expected):
        raise InputError(
            f"the motion and the alignment disagree on the sign of {disputed[0]}. "
            "Are they of the same arm? Run `sim2real-calib align` again."
        )
    return Signs(signs, np.full(count, SIGNS.aligned_log_odds))


def _fit_evidence(
    prior: ArmPrior,
    hypotheses: Floats,
    windows: Sequence[Window],
    sample: Sequence[Window],
    pool: Executor,
) -> Floats:
    """Fit the sample under each hypothesis, and judge all windows under Cauchy noise."""
    loaded, sizes_rad = prior.base.robot.gravity_loaded, []
    for signs in hypotheses:
        problem = ArmProblem(prior.base, pool, signs)
        problem, estimate = fit_full(
            problem, prior.parameters, sample, first_sample(sample), seed=0
        )
        # Every hypothesis answers for the same readings, whatever it took for contact.
        problem = problem.excluding(()).linearised(windows, estimate.values)
        by_window = problem.least_squares(windows).residuals(estimate.values)
        residuals_rad = np.concatenate(by_window)[:, loaded]
        sizes_rad.append(np.abs(residuals_rad[~np.isnan(residuals_rad)]))
    scale_rad = RAD_PER_TICK + np.median(sizes_rad, axis=1).min()
    losses = len(loaded) * np.log1p((np.array(sizes_rad) / scale_rad) ** 2).mean(axis=1)
    samples = min(duration_s(windows) / SIGNS.fit_independent_s, SIGNS.fit_max_samples)
    return np.asarray(samples * (losses.min() - losses))


def _regression_evidence(base: BaseModel, windows: Sequence[Window], hypotheses: Floats) -> Floats:
    """Return the log evidence for each row of signs. A contact can mislead it."""
    poses_rad, errors_rad, terms = map(np.concatenate, zip(*map(_blocks, windows), strict=True))
    if np.isnan(errors_rad).all():
        return np.zeros(len(hypotheses))
    return np.array([_regress(base, signs, poses_rad, errors_rad, terms) for signs in hypotheses])


def _blocks(window: Window) -> tuple[Floats, Floats, Floats]:
    """Return each block's pose, its tracking error, and the terms of motion that explain that."""
    motion, step_s, loaded = window.motion, SIGNS.step_s, window.robot.gravity_loaded
    angles_rad = motion.readings_at(motion.steps_s(step_s))
    speeds = np.gradient(angles_rad, step_s, axis=0)
    # At rest, friction still acts against the latest motion.
    rows, moving = np.arange(len(angles_rad))[:, None], np.abs(speeds) > SIGNS.moving_rad_s
    last_moved = np.maximum.accumulate(moving * rows)
    directions = np.take_along_axis(np.sign(speeds) * moving, last_moved, axis=0)
    accelerations = np.gradient(speeds, step_s, axis=0)
    terms = np.dstack([directions, speeds, speeds * np.abs(speeds), accelerations])
    commands_rad = motion.mean_commands(step_s)
    errors_rad = (commands_rad + np.roll(commands_rad, 1, axis=0)) / 2 - angles_rad
    errors_rad[((rows - last_moved) * step_s > SIGNS.fresh_s) | (directions == 0)] = np.nan

    def means(values: Floats) -> Floats:
        first = len(values) % SIGNS.block_steps or SIGNS.block_steps
        return block_means(values[first:], SIGNS.block_steps)

    return means(angles_rad), means(errors_rad)[:, loaded], means(terms)[:, loaded]


def _regress(
    base: BaseModel, signs: Floats, poses_rad: Floats, errors_rad: Floats, terms: Floats
) -> float:
    """Return the log evidence at the best stiffness. A row is one joint in one block."""
    loaded, used = base.robot.gravity_loaded, ~np.isnan(errors_rad)
    # With the poses this far apart in time, the only load is gravity.
    loads = loads_along(base, Mounting(signs, np.zeros(len(signs)), 0.0), poses_rad, period_s=1e3)
    torque_nm, errors_rad, terms = loads.torque_nm[:, loaded][used], errors_rad[used], terms[used]
    of_joint = np.eye(len(loaded))[np.nonzero(used)[1]]
    counts = of_joint.sum(axis=0).clip(min=1)
    shares = np.minimum(
        SIGNS.block_steps * SIGNS.step_s / SIGNS.independent_s, SIGNS.max_samples / counts
    )

    # Each column is scaled so that its coefficient's prior is the standard normal distribution.
    load_friction_nm = terms[:, 0] * np.abs(torque_nm)
    slopes = loads.slopes[:, loaded][used][:, [*loaded, -1]]
    torques_nm = np.column_stack(
        [
            slopes * [*[SIGNS.offset_rad] * len(loaded), SIGNS.payload_kg],
            of_joint * SIGNS.load_share * torque_nm[:, None],
            SIGNS.load_share * load_friction_nm,
        ]
    )
    own_terms = (of_joint[:, :, None] * terms[:, None]).reshape(len(of_joint), -1)
    others_rad = np.hstack([SIGNS.bias_rad * of_joint, SIGNS.motion_terms * own_terms])
    best = -np.inf
    for stiffness in SIGNS.stiffnesses_nm_rad:
        design = np.hstack([torques_nm / stiffness, others_rad])
        target = errors_rad - (torque_nm + SIGNS.load_friction * load_friction_nm) / stiffness
        weights = of_joint @ shares / SIGNS.first_error_rad**2
        for _ in range(4):  # Reweight for Laplace noise, so that contacts and steps do not decide.
            weighted = design.T * weights
            solution = np.linalg.solve(weighted @ design + np.eye(len(weighted)), weighted @ target)
            sizes_rad = np.hypot(target - design @ solution, SIGNS.model_error_rad)
            scales_rad = (sizes_rad @ of_joint / counts).clip(min=SIGNS.model_error_rad)
            weights = of_joint @ (shares / scales_rad) / sizes_rad
        best = max(best, -(shares * counts) @ np.log(scales_rad) - solution @ solution / 2)
    return float(best)
