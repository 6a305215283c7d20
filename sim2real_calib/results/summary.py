"""What a fit's result says, in a few lines. The terminal and the report share them."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sim2real_calib.logs.windows import WINDOWS
from sim2real_calib.manifest import (
    Finding,
    FittedValue,
    Manifest,
    MjcfManifest,
    ResidualGain,
    ServoManifest,
)
from sim2real_calib.model.calibration import REPORT_NAME
from sim2real_calib.results.report import short_name

MODEL_TITLES = {"stock": "Stock model", "drop_in": "Drop-in MJCF", "full": "Full model"}


@dataclass(frozen=True)
class SummaryConfig:
    """When a result calls for a remark. Tuned by judgement."""

    poor_deg: float = 1.0  # A model with a larger held-out RMS error is poor.
    long_delay_s: float = 0.05  # A longer delay needs priming at the start of an episode.
    much_left_out: float = 0.15  # The share of the motion left out that casts doubt on the fit.
    unlimited_rad_s2: float = 300.0  # A higher acceleration limit is reported as none.
    listed_logs: int = 5  # A longer list is cut short.
    line_width: int = 96


SUMMARY = SummaryConfig()


def summary_text(manifest: Manifest, folder: Path) -> str:
    """Return the errors before and after, what to know about them, and where the files are."""
    remarks = [f"- {finding.text}" for finding in findings(manifest)]
    remarks = [textwrap.fill(each, SUMMARY.line_width, subsequent_indent="  ") for each in remarks]
    if isinstance(manifest, ServoManifest):
        advice = textwrap.fill(f"Next: {next_step(manifest)}", SUMMARY.line_width)
        lines = [*_servo_table(manifest), *remarks, advice]
    else:
        lines = [*_mjcf_table(manifest), *remarks]
    lines += [f"Model:  {folder / manifest.model_name}", f"Report: {folder / REPORT_NAME}"]
    return "\n".join(lines)


def findings(manifest: Manifest) -> list[Finding]:
    """Return what a user should know before trusting the model, the gravest first."""
    residual = _of_residual(manifest.residual)
    if isinstance(manifest, MjcfManifest):
        return [*manifest.findings, *residual]
    return [*_of_accuracy(manifest), *_of_frames(manifest), *residual, *_of_logs(manifest)]


def next_step(manifest: ServoManifest) -> str:
    """Return the one thing most worth doing. Only an SO-101 has commands that move or check it."""
    causes = [each.cause for each in manifest.remaining_error.values()]
    if manifest.held_out.error_deg["full"]["arm"] > SUMMARY.poor_deg:
        return "Do not train on this model. Find the cause in the report, and record again."
    if causes.count("experiment") > len(causes) / 2:
        if manifest.robot:
            return "Record richer motion, and fit it with this folder as the prior."
        return "Record richer motion with `record --refine`, and add it with `fit --prior`."
    train = f"Train on {manifest.model_name}"
    if manifest.robot:
        return f"{train}."
    if not all(joint.parameters["offset"].identified for joint in manifest.joints.values()):
        return f"{train}. If the gripper's place in the world matters, first run `align`."
    return f"{train}, and run `check` on new logs from time to time."


def describe_limit(acceleration_rad_s2: float) -> str:
    unlimited = acceleration_rad_s2 > SUMMARY.unlimited_rad_s2
    return "none" if unlimited else f"{acceleration_rad_s2:.3g} rad/s²"


def _servo_table(manifest: ServoManifest) -> Iterator[str]:
    held_out, robot = manifest.held_out, manifest.robot_in()
    yield f"RMS error on {held_out.duration_s:.0f} s of motion that was not fitted:"
    for model, errors in held_out.error_deg.items():
        scored = [name for name in robot.names_of(robot.is_gripper) if name in errors]
        grippers = "".join(f"  ({name} {errors[name]:.2f}°)" for name in scored)
        tip = f"{held_out.tool_tip_mm[model]:5.1f} mm at the tool tip"
        yield f"  {MODEL_TITLES[model]:13} {errors['arm']:5.2f}° {tip}{grippers}"
    if manifest.repeatability_deg:
        yield f"  {'Repeatability':13} {manifest.repeatability_deg['arm']:5.2f}°"


def _mjcf_table(manifest: MjcfManifest) -> Iterator[str]:
    width = max(map(len, [*manifest.parameters, *manifest.columns]))
    yield "Parameters, with 95% intervals:"
    for name, entry in manifest.parameters.items():
        value = f"{entry.value:.5g} {entry.unit.strip('1')}"
        yield f"  {name:{width}}  {value:20} {entry.low:.5g} to {entry.high:.5g}"
    if manifest.held_out:
        yield f"RMS error on {manifest.held_out.duration_s:.3g} s that the fit had not seen:"
        for name, errors in manifest.held_out.rms.items():
            change = f"{errors['stock']:.3g} → {errors['fitted']:.3g}"
            yield f"  {name:{width}}  {change}  (noise {manifest.columns[name].noise:.3g})"


def _of_residual(channels: Mapping[str, ResidualGain] | None) -> list[Finding]:
    if channels is None:
        return []
    gains = ", ".join(
        f"{name} by {1 - each.rms_after / each.rms_before:.0%}"
        for name, each in channels.items()
        if each.kept
    )
    if gains:
        text = f"The learned residual lowers the held-out error of {gains}. `replay` applies it."
    else:
        text = "The learned residual does not clearly lower the held-out error, so it was dropped."
    return [Finding("residual", text)]


def _of_accuracy(manifest: ServoManifest) -> Iterator[Finding]:
    errors_deg, robot = manifest.held_out.error_deg, manifest.robot_in()
    arm = robot.names_of(robot.is_arm)
    if poor := [joint for joint in arm if errors_deg["full"].get(joint, 0) > SUMMARY.poor_deg]:
        yield Finding(
            "poor_fit",
            f"The model explains {', '.join(poor)} poorly. Look at the report's traces for "
            "contacts, a loose part, or commands that are not the ones that were sent.",
        )
    elif errors_deg["drop_in"]["arm"] > SUMMARY.poor_deg:
        yield Finding(
            "poor_drop_in",
            "Plain MJCF cannot follow this arm well. Train with the full model if you can.",
        )
    delay_s = max(joint.drop_in["delay"].value for joint in manifest.joints.values())
    if delay_s > SUMMARY.long_delay_s:
        yield Finding(
            "long_delay",
            f"The drop-in's delay is {1000 * delay_s:.0f} ms, so begin each episode with "
            "`start_at_rest`.",
        )


def _of_frames(manifest: ServoManifest) -> Iterator[Finding]:
    """Say how the logs' angles differ from the model's, and the commands from the angles."""
    if flipped := [name for name, joint in manifest.joints.items() if joint.sign < 0]:
        yield Finding("reversed", f"Reversed against the model: {', '.join(flipped)}.")
    mismatched = []
    for name, joint in manifest.joints.items():
        scale, bias = joint.parameters["goal_scale"], joint.parameters["goal_bias"]
        if scale.identified and not (scale.low < 1 < scale.high and bias.low < 0 < bias.high):
            mismatched.append(f"{name} ×{scale.value:.3f} {math.degrees(bias.value):+.1f}°")
    if mismatched:
        yield Finding(
            "command_scale",
            "The arm moves as if its commands had another scale or zero than its positions "
            f"({', '.join(mismatched)}), and the model copies that. A driver's unit conversion can "
            "do it. If yours cannot, these logs mislead the fit, and its offsets are doubtful.",
        )
    offsets = {name: joint.parameters["offset"] for name, joint in manifest.joints.items()}
    if known := [f"{name} {_degrees(each)}" for name, each in offsets.items() if each.identified]:
        yield Finding("offsets", f"Offsets: {', '.join(known)}.")
    if unknown := [name for name, each in offsets.items() if not each.identified]:
        zero = "the logs'" if manifest.robot else "LeRobot's"
        cure = "" if manifest.robot else " `align` settles that."
        yield Finding(
            "unknown_offsets",
            f"The motion does not show the offset of {', '.join(unknown)}, so {zero} zero is "
            f"kept unless you assumed another.{cure}",
        )


def _of_logs(manifest: ServoManifest) -> Iterator[Finding]:
    logs = manifest.logs
    if others := [
        f"{short_name(log.name)} ({describe_limit(log.other_acceleration_rad_s2)})"
        for log in logs
        if log.other_acceleration_rad_s2
    ]:
        listed, rest = others[: SUMMARY.listed_logs], others[SUMMARY.listed_logs :]
        yield Finding(
            "acceleration_limits",
            "The servos' acceleration limit differs between the logs. The model's is "
            f"{describe_limit(manifest.parameters['acceleration'].value)}; these were fitted with "
            f"their own: {', '.join(listed)}{f' and {len(rest)} more' if rest else ''}.",
        )
    usable_s, fitted_s = sum(log.usable_s for log in logs), sum(log.fitted_s for log in logs)
    if left_out := [stretch for log in logs for stretch in log.left_out]:
        kinds = ", ".join(sorted({stretch.kind for stretch in left_out}))
        total_s = sum(each.end_s - each.start_s for each in left_out)
        text = f"Neither fitted nor scored: {total_s:.1f} s ({kinds}), listed in the report."
        touches = [each for each in left_out if each.kind != "dropped samples"]
        if sum(each.end_s - each.start_s for each in touches) > SUMMARY.much_left_out * usable_s:
            text += " If the arm touched nothing then, the model is wrong there."
        yield Finding("left_out", text)
    if fitted_s >= WINDOWS.max_fit_s:
        text = f"Fitted the most informative {fitted_s / 60:.0f} of {usable_s / 60:.0f} minutes."
        yield Finding("thinned", text)
    for log in logs:
        yield from (Finding("note", f"{short_name(log.name)}: {note}") for note in log.notes)


def _degrees(entry: FittedValue) -> str:
    half_width_deg = math.degrees(entry.high - entry.low) / 2
    return f"{math.degrees(entry.value):+.1f}° ± {half_width_deg:.1f}°"
