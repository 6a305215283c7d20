"""The schema of calibration.json, and its one loader. docs/formats.md explains each key.

The writers in ``results`` build these types, and every reader gets them from ``load_manifest``.
"""

import json
import re
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from sim2real_calib.arm.robot import Joint, Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike

FORMAT = 1
MANIFEST_NAME = "calibration.json"


class FittedValue(Struct, frozen=True):
    """One parameter's estimate.

    Attributes:
        value: The estimate.
        low: The lower end of its 95% interval.
        high: The upper end.
        unit: Its unit, or 1 if it has none.
        identified: The data determined it well. For a joint's, that joint's own data did.
        at_prior: The data hardly narrowed it at all.
        at_bound: It presses against one of its bounds.
    """

    value: float
    low: float
    high: float
    unit: str
    identified: bool
    at_prior: bool
    at_bound: bool


class FittedField(FittedValue, frozen=True):
    """A parameter of a fit with ``--parameters``.

    Attributes:
        inert: It changes nothing that was compared, so the model keeps its own value.
        fields: The paths that it sets.
    """

    inert: bool
    fields: tuple[str, ...]


class Finding(Struct, frozen=True):
    """Something to know before trusting a fit: a kind for programs, and a text for people."""

    kind: str
    text: str


class ResidualGain(Struct, frozen=True):
    """One channel's held-out error without and with the learned residual."""

    kept: bool
    rms_before: float
    rms_after: float


class Leftover(Struct, frozen=True):
    """90% of the full model's error lies within ``at_rest_rad + per_speed_s × speed``."""

    at_rest_rad: float
    per_speed_s: float


class DropInValue(Struct, frozen=True):
    """One parameter of the drop-in model."""

    value: float
    unit: str


class JointEntry(Struct, frozen=True):
    """One servo. Model angle = ``sign`` × reported angle + ``offset``."""

    sign: int
    sign_identified: bool
    sign_log_odds: float
    offset: float
    leftover: Leftover
    parameters: dict[str, FittedValue]
    drop_in: dict[str, DropInValue]


class ServoScores(Struct, frozen=True):
    """The held-out errors by model, and then by joint. ``arm`` pools all but the gripper."""

    duration_s: float
    error_deg: dict[str, dict[str, float]]
    max_error_deg: dict[str, dict[str, float]]
    tool_tip_mm: dict[str, float]


class SegmentError(Struct, frozen=True):
    """The full model's error by joint, in one kind of segment or in one log."""

    name: str
    rms_deg: dict[str, float]
    max_deg: dict[str, float]


class RemainingError(Struct, frozen=True):
    """What keeps a joint's error from being lower."""

    cause: str
    reason: str


class LeftOut(Struct, frozen=True):
    """A stretch of a log that was neither fitted nor scored."""

    start_s: float
    end_s: float
    kind: Literal["contact", "stall", "dropped samples"]
    joint: str | None
    peak_deg: float = 0.0


class ServoLog(Struct, frozen=True):
    """One log of a servo fit. Fields that ``Recording`` also has mean the same there."""

    name: str
    samples_sha256: str
    supply_v: float | None
    registers: dict[str, dict[str, int]]
    usable_s: float
    fitted_s: float
    scored_s: float
    other_acceleration_rad_s2: float | None
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]
    assumed_ranges: tuple[str, ...]
    zero_at_half_turn: bool


class RobotEntry(Struct, frozen=True):
    """A ``Robot`` whose model is the folder's file named ``model``."""

    name: str
    joints: tuple[Joint, ...]
    model: str
    tool_tip_site: str
    alignment_poses_rad: tuple[tuple[float | None, ...], ...] = ()

    @classmethod
    def of(cls, robot: Robot) -> Self:
        model, poses_rad = robot.mjcf_path.name, robot.alignment_poses_rad
        return cls(robot.name, robot.joints, model, robot.tool_tip_site, poses_rad)


class ServoManifest(Struct, frozen=True, kw_only=True, tag_field="kind", tag="servos"):
    """What ``calibrate`` found. ``robot`` is None for an SO-101."""

    format: int = FORMAT
    robot: RobotEntry | None = None
    joints: dict[str, JointEntry]
    parameters: dict[str, FittedValue]
    correlations: tuple[tuple[str, str, float], ...]
    sloppy_directions: tuple[str, ...]
    held_out: ServoScores
    repeatability_deg: dict[str, float] | None
    segments: tuple[SegmentError, ...]
    remaining_error: dict[str, RemainingError]
    excitation: dict[str, Any]  # As `grade --json` prints it.
    residual: dict[str, ResidualGain] | None = None
    logs: tuple[ServoLog, ...]
    base_model: str | None
    assumed: tuple[str, ...]
    assumptions: dict[str, dict[str, float]]  # As a user writes them for --assume.
    seed: int
    versions: dict[str, str]

    @property
    def all_parameters(self) -> dict[str, FittedValue]:
        """The shared parameters by name, and then each joint's as ``<joint>.<name>``."""
        return self.parameters | {
            f"{joint}.{name}": entry
            for joint, own in self.joints.items()
            for name, entry in own.parameters.items()
        }

    @property
    def model_name(self) -> str:
        """The name of the folder's fitted MJCF."""
        return self.robot_in().mjcf_path.name

    def robot_in(self, folder: PathLike = ".") -> Robot:
        """Return the robot. Its model's path needs the folder that this was read from."""
        if (entry := self.robot) is None:
            return SO101
        return Robot(
            name=entry.name,
            joints=entry.joints,
            mjcf_path=Path(folder) / Path(entry.model).name,
            tool_tip_site=entry.tool_tip_site,
            alignment_poses_rad=entry.alignment_poses_rad,
        )


class Column(Struct, frozen=True):
    """One column of the logs that was compared, with the noise of its readings."""

    noise: float


class MjcfScores(Struct, frozen=True):
    """The held-out RMS errors by column, and then of the ``stock`` and the ``fitted`` model."""

    duration_s: float
    rms: dict[str, dict[str, float]]


class ObjectiveEntry(Struct, frozen=True):
    """How predictions were judged."""

    loss: str
    space: str
    weights: dict[str, float]


class MjcfLog(Struct, frozen=True):
    """One log of a fit with ``--parameters``. One that was not fitted was only scored."""

    name: str
    samples_sha256: str
    fitted: bool


class MjcfManifest(Struct, frozen=True, kw_only=True, tag_field="kind", tag="mjcf"):
    """What ``identify`` found. ``model`` names the folder's fitted MJCF."""

    format: int = FORMAT
    model: str
    joints: dict[str, JointEntry] = {}  # Always empty, so that scripts can read both kinds alike.
    parameters: dict[str, FittedField]
    findings: tuple[Finding, ...]
    correlations: tuple[tuple[str, str, float], ...]
    sloppy_directions: tuple[str, ...]
    columns: dict[str, Column]
    held_out: MjcfScores | None
    residual: dict[str, ResidualGain] | None
    objective: ObjectiveEntry
    logs: tuple[MjcfLog, ...]
    base_model: str
    seed: int
    versions: dict[str, str]

    @property
    def model_name(self) -> str:
        """``model``, kept within the folder."""
        return Path(self.model).name


Manifest = ServoManifest | MjcfManifest


def load_manifest(folder: PathLike) -> Manifest:
    """Read a folder's calibration.json, of either kind.

    Raises:
        InputError: It is missing or damaged, or a later release wrote it in a newer format.
    """
    path = Path(folder) / MANIFEST_NAME
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise InputError(
                f"{path} has format {document['format']}, but this version of sim2real_calib reads "
                f"up to {FORMAT}. Upgrade it."
            )
        _add_later_keys(document)
        manifest: Manifest = msgspec.convert(document, Manifest)
    except OSError as error:
        raise InputError(f"cannot read the calibration {path}: {error.strerror}") from error
    except msgspec.ValidationError as error:
        cause = str(error).replace("Object missing required field", "it lacks").replace("`", "'")
        raise InputError(f"{path} is not a whole calibration: {cause}") from error
    except KeyError as error:
        raise InputError(f"{path} is not a whole calibration: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a calibration: {error}") from error
    return manifest


def load_servo_manifest(folder: PathLike) -> ServoManifest:
    """Like ``load_manifest``, but refuse the folder of a fit with ``--parameters``."""
    manifest = load_manifest(folder)
    if not isinstance(manifest, ServoManifest):
        raise InputError(
            f"{folder} was fitted with --parameters, so it has no servo model. Only `replay` "
            "takes such a folder."
        )
    return manifest


def encode_manifest(manifest: Manifest) -> str:
    """Return the text of calibration.json. NumPy's scalars are written as Python's."""
    document = msgspec.to_builtins(manifest, enc_hook=lambda scalar: scalar.item())
    return json.dumps(document, indent=1, allow_nan=False)


def _add_later_keys(document: dict[str, Any]) -> None:
    """Work out the keys that the first release did not write, from what it did write."""
    if document.setdefault("kind", "mjcf" if "model" in document else "servos") != "servos":
        return
    for log in document.get("logs", ()):
        # These are that release's sentences, so they never change.
        notes = " ".join(log["notes"])
        lists = re.findall(r"A usual range is assumed for what hardly moves: ([\w, ]+)", notes)
        log.setdefault("assumed_ranges", [joint for each in lists for joint in each.split(", ")])
        log.setdefault("zero_at_half_turn", "zero is taken to be tick 2048" in notes)
    if "assumptions" not in document:
        document["assumptions"] = _assumptions_from_results(document)


def _assumptions_from_results(document: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Stand in for priors of which only the names were stored, with what was fitted under them.

    The sigma is twice the result's, since a later fit counts the motion behind it again.
    """
    results = {}
    for key in document.get("assumed", ()):
        joint, _, name = key.rpartition(".")
        if name in document["parameters"]:
            results[name] = document["parameters"][name]
        else:
            for each in [joint] if joint else document["joints"]:
                results[f"{each}.{name}"] = document["joints"][each]["parameters"][name]
    return {
        key: {"value": result["value"], "sigma": (result["high"] - result["low"]) / 2}
        for key, result in results.items()
    }
