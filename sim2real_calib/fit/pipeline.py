"""The fit of an arm, from its logs to both scored models. docs/method.md has the steps."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import mujoco
import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate, Problem, Progress, gauss_newton
from sim2real_calib.estimation.parameters import Space, Values
from sim2real_calib.estimation.posterior import Interval, Posterior
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.distil import fit_drop_in
from sim2real_calib.fit.full_model import first_sample, fit_full
from sim2real_calib.fit.grade import Grade, grade
from sim2real_calib.fit.prior import (
    ArmPrior,
    arm_prior,
    check_rates,
    known_half_ranges_rad,
    settle_offsets,
    with_poses,
)
from sim2real_calib.fit.problem import ArmProblem, merge
from sim2real_calib.fit.score import Replay, replay_models, scored
from sim2real_calib.fit.signs import Signs, find_signs
from sim2real_calib.logs.recording import Recording
from sim2real_calib.logs.screening import screen
from sim2real_calib.logs.windows import Exclusion, Window, cut, dropped_samples, thin
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import SAMPLE_COUNT, Calibration
from sim2real_calib.model.drop_in import build_spec
from sim2real_calib.model.limits import joint_limits_rad
from sim2real_calib.model.priors import Assumptions
from sim2real_calib.model.replay import BAND, ErrorBound, activity_rad_s, unknown_rad
from sim2real_calib.model.residual import Learned, Predicted, learn
from sim2real_calib.model.surrogate import Actuator, needs_compiling


@dataclass(frozen=True)
class ArmFit:
    """All that a fit found, and all that a calibration folder is written from."""

    prior: ArmPrior
    recordings: Sequence[Recording]  # The logs, with notes on what was found in them.
    fitted_count: int  # The first so many were fitted. The rest only validate.
    usable_windows: Sequence[Window]
    windows: Sequence[Window]  # Those that were used.
    seed: int
    calibration: Calibration  # The signs, and the full model's values.
    signs: Signs  # The evidence for the signs.
    posterior: Posterior
    intervals: Mapping[str, Interval]  # Its summary, by parameter.
    samples: Values  # Joint draws from it.
    error_bound: ErrorBound  # The error that the full model leaves.
    drop_in: Values
    spec: mujoco.MjSpec  # The drop-in model.
    replays: Sequence[Replay]  # All windows through the surrogates of both models.
    scores: Sequence[Replay]  # The held-out ones through those and the stock model, in MuJoCo.
    grade: Grade  # How well the fitted motion excites the arm.
    exclusions: Sequence[Exclusion]  # Where the arm touched something, or samples were dropped.
    acceleration_limits_rad_s2: Mapping[int, float]  # By log, where it is not the published one.
    learned: Learned | None = None  # The residual, if one was asked for.


def fit_recordings(
    logs: Sequence[Recording],
    validate: Sequence[Recording] = (),
    *,
    base: BaseModel,
    alignment: Alignment | None = None,
    assumptions: Assumptions | None = None,
    seed: int = 0,
    progress: Progress = lambda _: None,
    threads: int | None = None,
) -> ArmFit:
    """Fit the ``logs``. Held-out motion, theirs or ``validate``, is only searched for contacts."""
    if not logs:
        raise InputError("there are no logs to fit")
    robot = base.robot
    recordings, motions = screen(
        [replace(log, robot=robot) for log in (*logs, *validate)], len(logs)
    )
    usable_windows = cut(recordings, motions, len(logs))
    windows = thin(usable_windows, len(logs))
    fitted = [window for window in windows if not window.held_out]
    first_windows = first_sample(windows)
    prior = arm_prior(base, recordings[: len(logs)], motions, alignment, assumptions or {})
    if needs_compiling():
        progress("The next stages compile the servo model, on this first run only")

    # The windows already fill the cores, and BLAS's threads would change the order of its sums.
    with threadpool_limits(1), ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        progress("Checking the joints' signs")
        signs = find_signs(prior, fitted, first_windows, pool)
        problem = ArmProblem(base, pool, signs.values)
        problem, estimate = fit_full(
            problem, prior.parameters, windows, first_windows, seed, progress
        )
        limits_rad_s2 = problem.acceleration_limits_rad_s2

        progress("Estimating the uncertainty")
        problem = problem.linearised(fitted, estimate.values)
        least_squares = problem.least_squares(fitted)
        posterior = with_poses(Posterior.about(estimate, least_squares), prior.alignment)
        offsets_rad, offset_interval = settle_offsets(
            posterior, prior.alignment, prior.unseen_reach_rad
        )
        values = _refit(least_squares, estimate, offsets_rad)
        calibration = Calibration(signs.values, values, robot)
        samples = posterior.sample(values, SAMPLE_COUNT, np.random.default_rng(seed))

        progress("Fitting the drop-in model")
        drop_in = fit_drop_in(problem, values, first_windows, fitted)
        replays = _replays(problem, windows, {"full": values, "drop_in": drop_in})
        fitted_replays = [replay for replay in replays if not replay.window.held_out]
        error_bound = _error_bound(problem, fitted_replays, samples)
        unflipped = [window.motion.mapped(lambda rad: signs.values * rad) for window in fitted]
        excitation = grade(unflipped, values, robot)

        progress("Scoring in MuJoCo")
        half_ranges_rad = known_half_ranges_rad(recordings[: len(logs)])
        limits_rad = joint_limits_rad(base, calibration, motions, half_ranges_rad)
        spec = build_spec(base, replace(calibration, values=drop_in), limits_rad)
        held_out = scored(windows, limits_rad_s2)
        scores = replay_models(
            base.model, spec.compile(), calibration, held_out, problem.exclusions, pool
        )

    return ArmFit(
        prior=prior,
        recordings=check_rates(recordings, values["acceleration"].item(), limits_rad_s2),
        fitted_count=len(logs),
        usable_windows=usable_windows,
        windows=windows,
        seed=seed,
        calibration=calibration,
        signs=signs,
        posterior=posterior,
        intervals=_intervals(posterior, values, fitted) | {"offset": offset_interval},
        samples=samples,
        error_bound=error_bound,
        drop_in=drop_in,
        spec=spec,
        replays=replays,
        scores=scores,
        grade=excitation,
        exclusions=merge([*problem.exclusions, *dropped_samples(recordings, motions)]),
        acceleration_limits_rad_s2=limits_rad_s2,
    )


def with_residual(fit: ArmFit) -> ArmFit:
    """Learn from the fitted windows, each as replayed under its log's own acceleration limit."""

    def predicted(replay: Replay) -> Predicted:
        predicted_rad = replay.predicted_rad["full"].astype(float)
        return Predicted(replay.window.motion, predicted_rad, replay.readings_rad)

    fitted = [predicted(replay) for replay in fit.replays if not replay.window.held_out]
    return replace(fit, learned=learn(fitted, [predicted(replay) for replay in fit.scores]))


def _refit(problem: Problem, estimate: Estimate, offsets_rad: Floats) -> Values:
    """Return the values that go with the offsets to be published."""
    if np.allclose(offsets_rad, estimate.values["offset"]):
        return estimate.values
    priors = estimate.space.parameters
    settled = Space({**priors, "offset": priors["offset"].fixed(offsets_rad)}.values())
    return gauss_newton(problem, estimate.moved(settled, estimate.values), 2).values


def _intervals(
    posterior: Posterior, values: Values, fitted: Sequence[Window]
) -> dict[str, Interval]:
    centred = replace(posterior, mean=posterior.space.point(values))
    # Roughness can pass for a little information, even on a joint that was never read.
    read = np.any([np.isfinite(window.counted()).any(axis=0) for window in fitted], axis=0)
    return {
        name: replace(each, identified=each.identified & read) if len(each.low) > 1 else each
        for name, each in centred.intervals().items()
    }


def _replays(
    problem: ArmProblem, windows: Sequence[Window], models: Mapping[Actuator, Values]
) -> list[Replay]:
    predicted = {
        name: problem.least_squares(windows, name).predictions(values)
        for name, values in models.items()
    }
    return [
        Replay(
            window,
            window.counted(problem.exclusions),
            {name: predicted[name][i] for name in models},
        )
        for i, window in enumerate(windows)
    ]


def _error_bound(problem: ArmProblem, replays: Sequence[Replay], samples: Values) -> ErrorBound:
    members = {name: rows[: BAND.members] for name, rows in samples.items()}
    least_squares = problem.least_squares([replay.window for replay in replays])
    return ErrorBound.covering(
        np.concatenate([replay.errors_rad("full") for replay in replays]),
        np.concatenate(least_squares.each(members, lambda _, predicted: unknown_rad(predicted))),
        np.concatenate(
            [activity_rad_s(r.window.motion.time_s, r.predicted_rad["full"]) for r in replays]
        ),
    )
