"""Refits a calibration for a target, and writes the result whole or not at all."""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.export.mjcf import write_mjcf
from sim2real_calib.export.publish import check_free
from sim2real_calib.export.targets import TARGETS
from sim2real_calib.export.targets.ensemble import fit_mixture, load_spreads
from sim2real_calib.export.targets.mixture_file import describe_mixture, score_band
from sim2real_calib.export.targets.position import fit_delayed, fit_filtered, position_spec
from sim2real_calib.export.targets.settings import isaaclab_module, mjlab_module
from sim2real_calib.export.targets.source import Source
from sim2real_calib.export.targets.statement import STATEMENT_NAME, in_words, state
from sim2real_calib.export.targets.urdf import Urdf
from sim2real_calib.fit.optimise import Progress
from sim2real_calib.model.calibration import MJCF_NAME
from sim2real_calib.model.parameters import Values
from sim2real_calib.randomisation import FILE_NAME, Randomisation

_STEPS_S = (0.0005, 0.01)


def export(
    folder: str | os.PathLike[str],
    target: str,
    out: str | os.PathLike[str],
    *,
    timestep_s: float | None = None,
    urdf: str | os.PathLike[str] | None = None,
    progress: Progress = lambda _: None,
) -> dict[str, Any]:
    """Write a calibration for one of ``TARGETS``, and return what its export.json says.

    Args:
        folder: The calibration.
        target: What to write.
        out: A folder that does not exist yet.
        timestep_s: The physics step that you will train with. By default, the drop-in's.
        urdf: The file to start from, for the target ``urdf``.
        progress: Is told of each stage as it begins.

    Raises:
        InputError: A file or an argument cannot be used.
    """
    folder, out = Path(folder), Path(out)
    _check(target, out, timestep_s, has_urdf=bool(urdf))
    robot = Urdf.load(Path(urdf)) if urdf else None
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        source = Source.load(folder, pool)
        spreads = load_spreads(source.folder) if target == "randomisation" else None
        step_s = timestep_s or float(source.bench.base.model.opt.timestep)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".writing-", dir=out.parent) as name:
                (draft := Path(name) / "export").mkdir()
                progress("Refitting the actuators")
                if target in ("portable", "randomisation"):
                    statement = _write_filtered(source, target, step_s, draft, spreads, progress)
                else:
                    statement = _write_delayed(source, target, step_s, draft, robot)
                _write_json(draft / STATEMENT_NAME, statement)
                draft.rename(out)
        except OSError as error:
            raise CalibError(f"cannot write to {out}: {error.strerror}") from error
    return statement


def _check(target: str, out: Path, timestep_s: float | None, *, has_urdf: bool) -> None:
    if target not in TARGETS:
        raise InputError(f"there is no target {target}. Choose from {', '.join(TARGETS)}.")
    if (target == "urdf") != has_urdf:
        raise InputError("--to urdf and --urdf FILE go together: the export starts from your URDF")
    if timestep_s is not None and not _STEPS_S[0] <= timestep_s <= _STEPS_S[1]:
        raise InputError(
            f"the timestep must be {_STEPS_S[0]} to {_STEPS_S[1]} seconds, not {timestep_s:g}. "
            "It is the physics step, not the policy's."
        )
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never overwritten. Choose another with --out.")
    check_free(out)


def _write_filtered(
    source: Source,
    target: str,
    step_s: float,
    draft: Path,
    spreads: Values | None,
    progress: Progress,
) -> dict[str, Any]:
    estimate = fit_filtered(source, step_s)
    spec = position_spec(source, estimate.values, step_s)
    write_mjcf(spec, draft / MJCF_NAME)
    statement = state(source, target, estimate.values, spec.compile())
    if spreads:
        progress("Fitting the mixture")
        mixture, components = fit_mixture(source, estimate, step_s, spreads)
        arms = Randomisation(spec.compile(), mixture, source.bench.base.tip_in_tool_m)
        _write_json(
            draft / FILE_NAME, describe_mixture(arms, components, estimate.space.parameters)
        )
        progress("Scoring the ensemble in MuJoCo")
        statement["held_out"]["band"] = score_band(source, Randomisation.load(draft))
    return statement


def _write_delayed(
    source: Source, target: str, step_s: float, draft: Path, robot: Urdf | None
) -> dict[str, Any]:
    values = fit_delayed(source, step_s)
    spec = position_spec(source, values, step_s)
    statement = state(source, target, values, spec.compile())
    if robot:
        robot.calibrate(source, values)
        robot.write(draft / "so101.urdf")
        return statement
    if target == "mjlab":  # It adds the actuators itself.
        for actuator in list(spec.actuators):
            spec.delete(actuator)
        for key in spec.keys:
            key.ctrl = []
        write_mjcf(spec, draft / MJCF_NAME)
    module = mjlab_module if target == "mjlab" else isaaclab_module
    text = module(values, step_s, [*in_words(statement)])
    (draft / "so101_actuators.py").write_text(text, encoding="utf-8")
    return statement


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")
