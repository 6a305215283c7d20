"""Fits the fields that you choose of any MJCF: from a rig's logs to a calibration folder."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from sim2real_calib.arm.so101 import MJCF_PATH
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.files import PathLike
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import digest
from sim2real_calib.mjcf_fit.model import Rig, Unknown, read_unknowns
from sim2real_calib.mjcf_fit.objective import Objective
from sim2real_calib.mjcf_fit.pipeline import fit_rig
from sim2real_calib.mjcf_fit.signals import read_recording
from sim2real_calib.mjcf_fit.simulator import quietly
from sim2real_calib.model.base import check_writable, load_mjcf
from sim2real_calib.results.fit_result import FitResult, Logs, as_recordings
from sim2real_calib.results.folder import check_free
from sim2real_calib.results.mjcf_fit import RigResult, mjcf_name, write_rig_folder

__all__ = ["Objective", "Unknown", "identify"]

_HUBER = Objective()


def identify(
    logs: Logs,
    out: PathLike,
    *,
    parameters: PathLike | Mapping[str, Unknown],
    model: PathLike | None = None,
    validate: Logs = (),
    objective: Objective = _HUBER,
    residual: bool = False,
    cost_curves: bool = False,
    options: ReadOptions = INFER,
    seed: int = 0,
    progress: Progress = lambda _: None,
) -> FitResult:
    """Fit fields of a model, and write it with calibration.json and report.html to ``out``.

    Example:
        >>> mass = Unknown("body/pole/mass", min=0.2, max=5)
        >>> fit = identify(["swing.csv"], "out", model="pendulum.xml", parameters={"mass": mass})
        >>> fit.parameters["mass"].value

    Args:
        logs: CSV files or ``Recording``s in the model's own units, or any logs of an SO-101.
        out: A folder that holds no calibration yet. Nothing is written if the fit fails.
        parameters: What to fit, by name, or the YAML file that says so.
        model: The MJCF. By default, the package's SO-101.
        validate: Logs to score on and never fit. Without any, the end of each run is scored
            before it is fitted too.
        objective: How predictions are judged.
        residual: Also learn a correction for the error that is left.
        cost_curves: Plot the cost along each parameter in the report.
        options: What an SO-101's bags and data sets leave open.
        seed: Fixes the result, on any number of threads.
        progress: Is told of each stage as it begins.

    Raises:
        InputError: A file cannot be used, or the logs cannot be fitted.
    """
    model, out = Path(model or MJCF_PATH), Path(out)
    check_free(out, mjcf_name(model))
    if seed < 0:
        raise InputError("the seed must not be negative")
    unknowns = parameters if isinstance(parameters, Mapping) else read_unknowns(Path(parameters))
    rig = Rig(*load_mjcf(model)).bound(unknowns)
    check_writable(rig.spec, model)
    progress("Reading the logs")
    read = partial(read_recording, model=rig.model, options=options)
    fitted, others = as_recordings(logs, read), as_recordings(validate, read)
    if not fitted:
        raise InputError("logs must hold one or more paths")
    if not objective.aligned and (others or residual):
        raise InputError(
            f"the {objective.loss} loss ignores time, which validation and a residual need"
        )
    digests = {digest(log) for log in fitted}
    if seen := [log.name for log in others if digest(log) in digests]:
        raise InputError(f"{seen[0]} is fitted too, so it cannot validate the fit")
    # The rollouts already fill the cores, and BLAS's threads would change the order of its sums.
    with threadpool_limits(1), quietly():
        fit, learned, curves = fit_rig(rig, fitted, others, objective, seed, progress), None, {}
        if residual:
            progress("Learning the residual")
            learned = fit.learn_residual()
        if cost_curves:
            progress("Tracing the cost along each parameter")
            curves = fit.cost_curves()
        progress("Writing the model and the report")
        write_rig_folder(RigResult(fit, model, fitted, others, seed, learned, curves), out)
    return FitResult.load(out)
