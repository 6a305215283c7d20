"""The fit of an SO-101, from windows of its logs to both models. docs/method.md has the steps."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.drop_in import fit_drop_in
from sim2real_calib.fit.full import SAMPLE_S, Progress, fit_full
from sim2real_calib.fit.posterior import Interval, information, intervals
from sim2real_calib.fit.signs import Signs, find_signs
from sim2real_calib.fit.windows import Exclusion, Window, most_informative
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.parameters import Parameter, Values


@dataclass(frozen=True)
class ArmFit:
    """All that a fit found.

    Attributes:
        calibration: The signs, and the full model's values.
        intervals: By parameter of the full model.
        signs: The evidence for the signs.
        drop_in: The drop-in model's values.
        exclusions: Where the arm touched something.
        accelerations: By log, the firmware's limit in rad/s², where it is not the published one.
    """

    calibration: Calibration
    intervals: Mapping[str, Interval]
    signs: Signs
    drop_in: Values
    exclusions: Sequence[Exclusion]
    accelerations: Mapping[int, float]


def fit_arm(
    base: BaseModel,
    priors: Mapping[str, Parameter],
    windows: Sequence[Window],
    pool: Executor,
    seed: int,
    progress: Progress,
) -> ArmFit:
    """Fit the windows that are not held out. The others are only searched for contacts."""
    fitted = [window for window in windows if not window.held_out]
    sample = most_informative(fitted, SAMPLE_S)
    progress("Checking the joints' signs")
    signs = find_signs(base, sample)
    bench = Bench(base, pool, signs.values)
    estimate = fit_full(bench, priors, windows, seed, progress)

    progress("Estimating the uncertainty")
    space, values = estimate.space, estimate.values
    bench.linearise(fitted, values)
    precision = information(bench.problem(fitted), estimate)

    progress("Fitting the drop-in model")
    return ArmFit(
        calibration=Calibration(signs.values, values),
        intervals=intervals(space, estimate.point, precision),
        signs=signs,
        drop_in=fit_drop_in(bench, values, sample, fitted),
        exclusions=bench.exclusions,
        accelerations=bench.accelerations,
    )
