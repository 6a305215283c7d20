"""Writes an SO-101's calibration folder."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats, rms
from sim2real_calib.estimation.parameters import Parameter
from sim2real_calib.estimation.posterior import correlations, sloppy_directions
from sim2real_calib.fit import score
from sim2real_calib.fit.pipeline import ArmFit
from sim2real_calib.fit.score import MODELS, Replay, errors_deg, spectra
from sim2real_calib.logs.recording import Recording, digest
from sim2real_calib.logs.windows import Window, duration_s
from sim2real_calib.model.calibration import FORMAT, MOTION_NAME
from sim2real_calib.model.priors import FULL, describe_assumptions, drop_in_priors
from sim2real_calib.results.folder import ALIGNMENT_NAME, publishing, store_motion
from sim2real_calib.results.report import (
    Document,
    describe_residual,
    panel,
    plotted,
    render,
    short_name,
    significant,
    some_rows,
    some_traces,
    versions,
)
from sim2real_calib.results.summary import (
    MODEL_TITLES,
    MUCH_LEFT_OUT,
    describe_limit,
    findings,
    next_step,
)

# The part of calibration.json that says how good the models are, and what to do next.

_MOST_SEGMENTS = 40


def describe_quality(fit: ArmFit) -> dict[str, Any]:
    robot, replays = fit.calibration.robot, fit.scores
    repeat_rad = score.repeatability_rad(fit.recordings, fit.replays)
    segments = score.errors_by_segment(fit.recordings, fit.replays)
    return {
        "held_out": {
            "duration_s": round(sum(replay.counted_s for replay in replays), 1),
            "error_deg": {model: errors_deg(replays, model) for model in MODELS},
            "max_error_deg": {
                model: _by_joint(
                    robot, _largest(np.concatenate([r.errors_rad(model) for r in replays]))
                )
                for model in MODELS
            },
            "tool_tip_mm": {
                model: score.tip_error_mm(fit.prior.base, fit.calibration, replays, model)
                for model in MODELS
            },
        },
        "repeatability_deg": None
        if repeat_rad is None
        else {"arm": np.degrees(rms(repeat_rad[robot.is_arm])), **_by_joint(robot, repeat_rad)},
        "segments": [
            {
                "name": name,
                "rms_deg": _by_joint(robot, rms(rows)),
                "max_deg": _by_joint(robot, _largest(rows)),
            }
            for name, rows in list(segments.items())[:_MOST_SEGMENTS]
        ],
        "remaining_error": dict(_causes(fit, repeat_rad)),
        "excitation": fit.grade.to_document(),
    }


def _causes(fit: ArmFit, repeat_rad: Floats | None) -> Iterator[tuple[str, dict[str, str]]]:
    fitted = [replay for replay in fit.replays if not replay.window.held_out]
    fitted_rad, held_out_rad = (
        rms(np.concatenate([replay.errors_rad("full") for replay in replays]))
        for replays in (fitted, fit.scores)
    )
    counted_s = sum(replay.counted_s for replay in fitted)
    flawed = counted_s < (1 - MUCH_LEFT_OUT) * duration_s([replay.window for replay in fitted])
    flawed |= any(recording.nominal_fps for recording in fit.recordings)
    for index in np.flatnonzero(np.isfinite(held_out_rad)).tolist():
        errors_rad = fitted_rad[index], held_out_rad[index]
        own_rad = 0 if repeat_rad is None else repeat_rad[index]
        cause, reason = score.likely_cause(index, errors_rad, own_rad, fit.intervals, flawed)
        yield fit.calibration.robot.joint_names[index], {"cause": cause, "reason": reason}


def _largest(errors_rad: Floats) -> Floats:
    return np.asarray(np.fmax.reduce(np.abs(errors_rad)))


def _by_joint(robot: Robot, angles_rad: Floats) -> dict[str, float]:
    pairs = zip(robot.joint_names, np.degrees(angles_rad).round(3).tolist(), strict=True)
    return {joint: angle_deg for joint, angle_deg in pairs if np.isfinite(angle_deg)}


# The content of calibration.json. docs/formats.md describes it.

_FLAGS = ("identified", "at_prior", "at_bound")


def build_manifest(fit: ArmFit) -> Document:
    assumptions = describe_assumptions(fit.prior.assumptions)
    robot = fit.calibration.robot
    return {
        "format": FORMAT,
        "robot": None if robot is SO101 else robot.to_document(),
        "joints": {joint: _joint(fit, index) for index, joint in enumerate(robot.joint_names)},
        "parameters": {p.name: _entry(fit, p, 0) for p in FULL if p.own_spread is None},
        "correlations": correlations(fit.posterior, robot.joint_names, coupled={"offset"}),
        "sloppy_directions": list(sloppy_directions(fit.posterior, robot.joint_names)),
        **describe_quality(fit),
        "residual": describe_residual(fit.learned, robot.joint_names),
        "logs": [_log(fit, index) for index in range(len(fit.recordings))],
        "base_model": fit.prior.base.name,
        "assumed": list(assumptions),
        "assumptions": assumptions,
        "seed": fit.seed,
        "versions": versions("numba"),
    }


def _entry(fit: ArmFit, parameter: Parameter, index: int) -> Document:
    value = fit.calibration.values[parameter.name][index]
    interval = fit.intervals[parameter.name]
    return {
        "value": significant(value),
        "low": significant(min(interval.low[index], value)),
        "high": significant(max(interval.high[index], value)),
        "unit": parameter.unit,
        **{flag: bool(getattr(interval, flag)[index]) for flag in _FLAGS},
    }


def _joint(fit: ArmFit, index: int) -> Document:
    entries = {p.name: _entry(fit, p, index) for p in FULL if p.own_spread is not None}
    return {
        "sign": int(fit.signs.values[index]),
        "sign_identified": fit.signs.identified[index],
        "sign_log_odds": round(fit.signs.log_odds[index], 1),
        "offset": entries["offset"]["value"],
        "leftover": {
            name: significant(each[index]) for name, each in vars(fit.error_bound).items()
        },
        "parameters": entries,
        "drop_in": {
            p.name: {"value": significant(fit.drop_in[p.name][index]), "unit": p.unit}
            for p in drop_in_priors(fit.calibration.values, fit.calibration.robot)
            if p.free
        },
    }


def _log(fit: ArmFit, index: int) -> Document:
    recording = fit.recordings[index]
    used = [window for window in fit.windows if window.log == index]
    return {
        "name": recording.name,
        "samples_sha256": digest(recording),
        "supply_v": recording.supply_v,
        "registers": recording.registers,
        "usable_s": _seconds([window for window in fit.usable_windows if window.log == index]),
        "fitted_s": _seconds([window for window in used if not window.held_out]),
        "scored_s": round(sum(r.counted_s for r in fit.scores if r.window.log == index), 1),
        "other_acceleration_rad_s2": fit.acceleration_limits_rad_s2.get(index),
        "left_out": [
            {
                "start_s": round(exclusion.start_s, 2),
                "end_s": round(exclusion.end_s, 2),
                "kind": exclusion.kind,
                "joint": exclusion.joint,
                "peak_deg": round(np.degrees(exclusion.peak_rad), 1),
            }
            for exclusion in fit.exclusions
            if exclusion.log == index
        ],
        "notes": list(recording.notes),
    }


def _seconds(windows: Sequence[Window]) -> float:
    return round(duration_s(windows), 1)


# What an SO-101's report shows, beyond its calibration.json.

_HIGHEST_HZ = 10
_SHOWN_UNITS = {"rad": ("°", math.degrees(1)), "s": ("ms", 1000), "kg": ("g", 1000), "1": ("", 1)}


def render_report(name: str, manifest: Document, fit: ArmFit) -> str:
    traces = [_trace(manifest, replay) for replay in some_traces(fit.scores)]
    context = {
        "title": f"{fit.calibration.robot.name} calibration: {name}",
        "findings": list(findings(manifest)),
        "next_step": next_step(manifest),
        "titles": MODEL_TITLES,
        "stock": _stock_values(fit.prior.base.model),
        "plots": {"traces": traces, "panels": _spectra(fit)},
        "describe_limit": describe_limit,
        "shown_units": _SHOWN_UNITS,
        "digits": 3,
        "odds": _odds,
    }
    return render("arm.html", manifest | context)


def _stock_values(model: mujoco.MjModel) -> dict[str, float]:
    """Return the base model's counterparts of the servo parameters, as the median of its joints."""
    columns = {
        "delay": model.actuator_delay,
        "stiffness": -model.actuator_biasprm[:, 1],
        "damping": model.dof_damping - model.actuator_biasprm[:, 2],
        "friction": model.dof_frictionloss,
        "armature": model.dof_armature,
        "torque_limit": model.actuator_forcerange[:, 1],
    }
    return {name: float(np.median(column)) for name, column in columns.items()}


def _spectra(fit: ArmFit) -> list[Document]:
    """Use the logs with the published acceleration limit, since the drop-in knows no other."""
    replays = [
        each for each in fit.replays if each.window.log not in fit.acceleration_limits_rad_s2
    ]
    frequencies_hz, errors, responses = spectra(replays)
    panels = {
        "gain": {key: np.abs(response) for key, response in responses.items()},
        "phase, °": {
            key: 90 - np.degrees(-np.angle(each * -1j) % math.tau)
            for key, each in responses.items()
        },
        "error, °/√Hz": {key: np.degrees(error) for key, error in errors.items()},
    }
    shown = frequencies_hz <= _HIGHEST_HZ
    return [
        panel(
            f"{joint}: {kind}",
            frequencies_hz[shown],
            {k: v[shown, index] for k, v in lines.items()},
            3,
        )
        for index, joint in enumerate(fit.calibration.robot.joint_names)
        if errors and errors["full"][:, index].any()
        for kind, lines in panels.items()
    ]


def _odds(log_odds: float) -> str:
    if log_odds > math.log(1000):
        return "odds over 1000 to 1"
    return f"odds {math.exp(log_odds):.3g} to 1" if log_odds else "no evidence"


def _trace(manifest: Document, replay: Replay) -> Document:
    window, motion = replay.window, replay.window.motion
    rows = some_rows(motion.time_s, window.start_s)
    angles_rad = {
        "commanded": motion.commands_at(motion.time_s),
        "measured": motion.readings,
        **replay.predicted_rad,
    }
    name = short_name(manifest["logs"][window.log]["name"])
    return {
        "title": f"{name}, {window.start_s:.0f}–{window.end_s:.0f} s",
        "time_s": motion.time_s[rows].round(3).tolist(),
        "channels": {
            joint: {
                key: plotted(np.degrees(angles[rows, index]), 2)
                for key, angles in angles_rad.items()
            }
            for index, joint in enumerate(window.robot.joint_names)
            if not np.isnan(motion.readings[:, index]).all()
        },
    }


def write_folder(fit: ArmFit, out: Path) -> None:
    fit = replace(fit, recordings=_without_paths(fit.recordings))
    # The report is made from the manifest as it is stored, which holds no NumPy scalars.
    manifest = json.loads(json.dumps(build_manifest(fit)))
    report = render_report(out.resolve().name, manifest, fit)
    with publishing(
        out, fit.calibration.robot.mjcf_path.name, fit.spec, manifest, report, fit.samples
    ) as draft:
        store_motion(draft / MOTION_NAME, fit.recordings[: fit.fitted], fit.windows)
        # The folder may hold the file that this fit was given.
        if fit.prior.alignment and not (out / ALIGNMENT_NAME).exists():
            (draft / ALIGNMENT_NAME).write_text(fit.prior.alignment.to_json(), encoding="utf-8")
        if fit.learned and fit.learned.residual:
            fit.learned.residual.save(draft)


def _without_paths(recordings: Sequence[Recording]) -> list[Recording]:
    """Give each log a short name of its own, since people share these folders."""
    renamed: dict[str, Recording] = {}
    for recording in recordings:
        name, number = short_name(recording.name), 1
        while name in renamed:
            number += 1
            name = f"{short_name(recording.name)} ({number})"
        renamed[name] = replace(recording, name=name)
    return list(renamed.values())
