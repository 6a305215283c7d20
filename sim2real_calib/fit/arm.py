"""The fit of an SO-101, from windows of its logs to both models. docs/method.md has the steps."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.drop_in import fit_drop_in
from sim2real_calib.fit.full import SAMPLE_S, Progress, fit_full
from sim2real_calib.fit.grade import Grade, grade
from sim2real_calib.fit.knowledge import Knowledge
from sim2real_calib.fit.leftover import measure_leftover
from sim2real_calib.fit.offsets import settle_offsets
from sim2real_calib.fit.optimise import refine
from sim2real_calib.fit.posterior import Interval, Posterior
from sim2real_calib.fit.replays import Replay
from sim2real_calib.fit.signs import Signs, find_signs
from sim2real_calib.fit.windows import Exclusion, Window, most_informative
from sim2real_calib.model.band import Leftover
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.parameters import Space, Values

_SAMPLES = 256


@dataclass(frozen=True)
class ArmFit:
    """All that a fit found.

    Attributes:
        calibration: The signs, and the full model's values.
        signs: The evidence for the signs.
        posterior: What is not known of the values.
        intervals: Its summary, by parameter.
        samples: Joint draws from it.
        leftover: The error that the full model leaves.
        drop_in: The drop-in model's values.
        replays: All windows through the surrogates of both models.
        grade: How well the fitted motion excites the arm.
        exclusions: Where the arm touched something.
        accelerations: By log, the firmware's limit in rad/s², where it is not the published one.
    """

    calibration: Calibration
    signs: Signs
    posterior: Posterior
    intervals: Mapping[str, Interval]
    samples: Values
    leftover: Leftover
    drop_in: Values
    replays: Sequence[Replay]
    grade: Grade
    exclusions: Sequence[Exclusion]
    accelerations: Mapping[int, float]


def fit_arm(
    known: Knowledge, windows: Sequence[Window], pool: Executor, seed: int, progress: Progress
) -> ArmFit:
    """Fit the windows that are not held out. The others are only searched for contacts."""
    fitted = [window for window in windows if not window.held_out]
    sample, alignment = most_informative(fitted, SAMPLE_S), known.alignment
    progress("Checking the joints' signs")
    signs = find_signs(known, fitted, sample, pool)
    bench = Bench(known.base, pool, signs.values)
    estimate = fit_full(bench, known.priors, windows, seed, progress)

    progress("Estimating the uncertainty")
    bench.linearise(fitted, estimate.values)
    posterior = Posterior.about(estimate, bench.problem(fitted))
    if alignment:
        # Poses measure the geometry itself and motion trusts the link masses, so poses weigh more.
        posed_rad, sigmas_rad = alignment.offsets_rad, alignment.sigmas_rad
        mean = posterior.observe("offset", posed_rad, sigmas_rad / 2).mean
        posterior = replace(posterior.observe("offset", posed_rad, sigmas_rad), mean=mean)
    offsets_rad, offset_interval = settle_offsets(posterior, alignment, known.unseen_reach_rad)
    if not np.allclose(offsets_rad, estimate.values["offset"]):
        priors = posterior.space.parameters
        settled = Space({**priors, "offset": priors["offset"].fixed(offsets_rad)}.values())
        estimate = refine(bench.problem(fitted), estimate.moved(settled, estimate.values), 2)
    values = estimate.values
    samples = posterior.sample(values, _SAMPLES, np.random.default_rng(seed))
    centred = replace(posterior, mean=posterior.space.point(values))
    # Roughness can pass for a little information, even on a joint that was never read.
    read = np.any([np.isfinite(window.counted()).any(axis=0) for window in fitted], axis=0)
    intervals = {
        name: replace(each, identified=each.identified & read) if len(each.low) > 1 else each
        for name, each in centred.intervals().items()
    }

    progress("Fitting the drop-in model")
    drop_in = fit_drop_in(bench, values, sample, fitted)
    problem = bench.problem(windows)
    predictions = zip(problem.predictions(values), problem.predictions(drop_in), strict=True)
    return ArmFit(
        calibration=Calibration(signs.values, values),
        signs=signs,
        posterior=posterior,
        intervals=intervals | {"offset": offset_interval},
        samples=samples,
        leftover=measure_leftover(bench, fitted, values, samples),
        drop_in=drop_in,
        replays=[
            Replay(window, target.readings, {"full": full, "drop_in": plain})
            for window, target, (full, plain) in zip(
                windows, problem.targets, predictions, strict=True
            )
        ],
        grade=grade([w.motion.mapped(signs.values, 0 * signs.values) for w in fitted], values),
        exclusions=bench.exclusions,
        accelerations=bench.accelerations,
    )
