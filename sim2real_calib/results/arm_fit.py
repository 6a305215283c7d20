"""Writes the folder of a servo fit: its calibration.json and its report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import mujoco
import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats, rms
from sim2real_calib.estimation.parameters import Parameter
from sim2real_calib.estimation.posterior import correlations
from sim2real_calib.fit import score
from sim2real_calib.fit.pipeline import ArmFit
from sim2real_calib.fit.score import MODELS, Replay, errors_deg, spectra
from sim2real_calib.logs.recording import Recording, digest
from sim2real_calib.logs.windows import duration_s
from sim2real_calib.manifest import (
    DropInValue,
    FittedValue,
    JointEntry,
    LeftOut,
    Leftover,
    RemainingError,
    RobotEntry,
    SegmentError,
    ServoLog,
    ServoManifest,
    ServoScores,
)
from sim2real_calib.model.calibration import MOTION_NAME
from sim2real_calib.model.priors import SERVO_PARAMETERS, describe_assumptions, drop_in_priors
from sim2real_calib.model.stored_motion import store_motion
from sim2real_calib.results import report, summary
from sim2real_calib.results.folder import ALIGNMENT_NAME, publishing, write_files
from sim2real_calib.results.report import REPORT, Document, short_name, significant
from sim2real_calib.results.summary import SUMMARY

# By the unit of calibration.json, the one that the report shows, and the factor to it.
_SHOWN_UNITS = {"rad": ("°", math.degrees(1)), "s": ("ms", 1000), "kg": ("g", 1000), "1": ("", 1)}


def write_folder(fit: ArmFit, out: Path) -> None:
    fit = replace(fit, recordings=_without_paths(fit.recordings))
    manifest = _manifest(fit)
    page = render_report(out.resolve().name, manifest, fit)
    with publishing(out, manifest.model_name) as draft:
        write_files(draft, manifest, fit.spec, page, fit.samples, fit.learned)
        store_motion(draft / MOTION_NAME, fit.recordings[: fit.fitted_count], fit.windows)
        # The folder may hold the file that this fit was given.
        if fit.prior.alignment and not (out / ALIGNMENT_NAME).exists():
            (draft / ALIGNMENT_NAME).write_text(fit.prior.alignment.to_json(), encoding="utf-8")


def render_report(name: str, manifest: ServoManifest, fit: ArmFit) -> str:
    robot = fit.calibration.robot
    traces = [_trace(manifest, replay) for replay in report.some_traces(fit.scores)]
    context = {
        "title": f"{robot.name} calibration: {name}",
        "arm_joints": robot.names_of(robot.is_arm),
        "findings": summary.findings(manifest),
        "next_step": summary.next_step(manifest),
        "titles": summary.MODEL_TITLES,
        "stock": _stock_values(fit.prior.base.model),
        "plots": {"traces": traces, "panels": _spectra(fit)},
        "describe_limit": summary.describe_limit,
        "shown_units": _SHOWN_UNITS,
        "digits": 3,
        "odds": _odds,
    }
    return report.render("arm.html", context, manifest)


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


def _manifest(fit: ArmFit) -> ServoManifest:
    robot, assumptions = fit.calibration.robot, describe_assumptions(fit.prior.assumptions)
    joints = robot.joint_names
    repeat_rad, repeat_deg = score.repeatability_rad(fit.recordings, fit.replays), None
    if repeat_rad is not None:
        arm_deg = float(np.degrees(rms(repeat_rad[robot.is_arm])))
        repeat_deg = {"arm": arm_deg, **_by_joint_deg(robot, repeat_rad)}
    segments = [
        SegmentError(name, _by_joint_deg(robot, rms(rows)), _largest_deg(robot, rows))
        for name, rows in score.errors_by_segment(fit.recordings, fit.replays).items()
    ]
    return ServoManifest(
        robot=None if robot == SO101 else RobotEntry.of(robot),
        joints={joint: _joint(fit, index) for index, joint in enumerate(joints)},
        parameters={p.name: _value(fit, p, 0) for p in SERVO_PARAMETERS if p.own_spread is None},
        correlations=tuple(correlations(fit.posterior, joints, coupled={"offset"})),
        sloppy_directions=tuple(report.sloppy_directions(fit.posterior, joints)),
        held_out=_scores(fit),
        repeatability_deg=repeat_deg,
        segments=tuple(segments[: REPORT.segments]),
        remaining_error=dict(_causes(fit, repeat_rad)),
        excitation=fit.grade.to_document(),
        residual=report.residual_gains(fit.learned, joints),
        logs=tuple(_log(fit, index) for index in range(len(fit.recordings))),
        base_model=fit.prior.base.name,
        assumed=tuple(assumptions),
        assumptions=assumptions,
        seed=fit.seed,
        versions=report.versions("numba"),
    )


def _joint(fit: ArmFit, index: int) -> JointEntry:
    parameters = {
        p.name: _value(fit, p, index) for p in SERVO_PARAMETERS if p.own_spread is not None
    }
    return JointEntry(
        sign=int(fit.signs.values[index]),
        sign_identified=fit.signs.identified[index],
        sign_log_odds=round(fit.signs.log_odds[index], 1),
        offset=parameters["offset"].value,
        leftover=Leftover(
            at_rest_rad=significant(fit.error_bound.at_rest_rad[index]),
            per_speed_s=significant(fit.error_bound.per_speed_s[index]),
        ),
        parameters=parameters,
        drop_in={
            p.name: DropInValue(significant(fit.drop_in[p.name][index]), p.unit)
            for p in drop_in_priors(fit.calibration.values, fit.calibration.robot)
            if p.free
        },
    )


def _value(fit: ArmFit, parameter: Parameter, index: int) -> FittedValue:
    value, interval = fit.calibration.values[parameter.name][index], fit.intervals[parameter.name]
    return FittedValue(
        value=significant(value),
        low=significant(min(interval.low[index], value)),
        high=significant(max(interval.high[index], value)),
        unit=parameter.unit,
        identified=bool(interval.identified[index]),
        at_prior=bool(interval.at_prior[index]),
        at_bound=bool(interval.at_bound[index]),
    )


def _scores(fit: ArmFit) -> ServoScores:
    robot, replays = fit.calibration.robot, fit.scores
    return ServoScores(
        duration_s=round(sum(replay.counted_s for replay in replays), 1),
        error_deg={model: errors_deg(replays, model) for model in MODELS},
        max_error_deg={
            model: _largest_deg(robot, np.concatenate([r.errors_rad(model) for r in replays]))
            for model in MODELS
        },
        tool_tip_mm={
            model: score.tip_error_mm(fit.prior.base, fit.calibration, replays, model)
            for model in MODELS
        },
    )


def _causes(fit: ArmFit, repeat_rad: Floats | None) -> Iterator[tuple[str, RemainingError]]:
    """Yield, for each joint that was scored, what keeps its error from being lower."""
    fitted = [replay for replay in fit.replays if not replay.window.held_out]
    fitted_rad, held_out_rad = (
        rms(np.concatenate([replay.errors_rad("full") for replay in replays]))
        for replays in (fitted, fit.scores)
    )
    counted_s = sum(replay.counted_s for replay in fitted)
    whole_s = duration_s([replay.window for replay in fitted])
    flawed = counted_s < (1 - SUMMARY.much_left_out) * whole_s
    flawed |= any(recording.nominal_fps for recording in fit.recordings)
    for index in np.flatnonzero(np.isfinite(held_out_rad)).tolist():
        errors_rad = fitted_rad[index], held_out_rad[index]
        own_rad = 0 if repeat_rad is None else repeat_rad[index]
        cause, reason = score.likely_cause(index, errors_rad, own_rad, fit.intervals, flawed)
        yield fit.calibration.robot.joint_names[index], RemainingError(cause, reason)


def _log(fit: ArmFit, index: int) -> ServoLog:
    recording = fit.recordings[index]
    usable = [window for window in fit.usable_windows if window.log == index]
    fitted = [window for window in fit.windows if window.log == index and not window.held_out]
    return ServoLog(
        name=recording.name,
        samples_sha256=digest(recording),
        supply_v=recording.supply_v,
        registers={joint: dict(own) for joint, own in recording.registers.items()},
        usable_s=round(duration_s(usable), 1),
        fitted_s=round(duration_s(fitted), 1),
        scored_s=round(sum(r.counted_s for r in fit.scores if r.window.log == index), 1),
        other_acceleration_rad_s2=fit.acceleration_limits_rad_s2.get(index),
        left_out=tuple(
            LeftOut(
                start_s=round(each.start_s, 2),
                end_s=round(each.end_s, 2),
                kind=each.kind,
                joint=each.joint,
                peak_deg=round(np.degrees(each.peak_rad), 1),
            )
            for each in fit.exclusions
            if each.log == index
        ),
        notes=recording.notes,
        assumed_ranges=recording.assumed_ranges,
        zero_at_half_turn=recording.zero_at_half_turn,
    )


def _largest_deg(robot: Robot, errors_rad: Floats) -> dict[str, float]:
    return _by_joint_deg(robot, np.fmax.reduce(np.abs(errors_rad)))


def _by_joint_deg(robot: Robot, angles_rad: Floats) -> dict[str, float]:
    pairs = zip(robot.joint_names, np.degrees(angles_rad).round(3).tolist(), strict=True)
    return {joint: angle_deg for joint, angle_deg in pairs if np.isfinite(angle_deg)}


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
    """Plot each joint's frequency response, and the spectrum of its error."""
    # The drop-in knows only the published acceleration limit, so other logs are left out.
    replays = [
        each for each in fit.replays if each.window.log not in fit.acceleration_limits_rad_s2
    ]
    frequencies_hz, errors, responses = spectra(replays)
    panels = {
        "gain": {key: np.abs(response) for key, response in responses.items()},
        "phase, °": {  # From 90° of lead to 270° of lag.
            key: 90 - np.degrees(-np.angle(each * -1j) % math.tau)
            for key, each in responses.items()
        },
        "error, °/√Hz": {key: np.degrees(error) for key, error in errors.items()},
    }
    shown = frequencies_hz <= REPORT.highest_hz
    return [
        report.panel(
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
    if log_odds > math.log(REPORT.highest_odds):
        return f"odds over {REPORT.highest_odds} to 1"
    return f"odds {math.exp(log_odds):.3g} to 1" if log_odds else "no evidence"


def _trace(manifest: ServoManifest, replay: Replay) -> Document:
    window, motion = replay.window, replay.window.motion
    rows = report.some_rows(motion.time_s, window.start_s)
    angles_rad = {
        "commanded": motion.commands_at(motion.time_s),
        "measured": motion.readings,
        **replay.predicted_rad,
    }
    name = short_name(manifest.logs[window.log].name)
    return {
        "title": f"{name}, {window.start_s:.0f}–{window.end_s:.0f} s",
        "time_s": motion.time_s[rows].round(3).tolist(),
        "channels": {
            joint: {
                key: report.plotted(np.degrees(angles[rows, index]), 2)
                for key, angles in angles_rad.items()
            }
            for index, joint in enumerate(window.robot.joint_names)
            if not np.isnan(motion.readings[:, index]).all()
        },
    }
