"""An arm's calibrations, of which the best on motion that none has seen is ``current``.

``current`` is a symbolic link, or a copy of the folder where links are refused, as on Windows.
Copying a history can also turn the link into such a folder, into a small file, or into nothing.
"""

import filecmp
import json
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
from filelock import FileLock

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.drift.evidence import Baseline
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.files import PathLike
from sim2real_calib.fit.problem import contacts_in
from sim2real_calib.fit.score import replay_fitted
from sim2real_calib.logs.recording import Motion, Recording, arm_motion, digest
from sim2real_calib.logs.screening import screen
from sim2real_calib.logs.windows import Span, Window, cut, duration_s, most_informative
from sim2real_calib.manifest import MANIFEST_NAME
from sim2real_calib.results.folder import StoredFit, check_free

CURRENT_NAME = "current"
_JOURNAL_NAME = "journal.jsonl"

type Action = Literal["promoted", "refused", "restored"]


@dataclass(frozen=True)
class PromotionConfig:
    """When a new calibration replaces the present one. Tuned by judgement."""

    most_compared_s: float = 200.0
    full_ratio: float = 0.95  # Its full model's error must be under this share of the old one's,
    drop_in_ratio: float = 1.1  # and its drop-in's under this.
    run_rows: int = 30  # So many rows, in which the readings change
    run_changes: int = 5  # so many times, do not recur by chance, even on the same commands.


PROMOTION = PromotionConfig()


@dataclass(frozen=True)
class Event:
    """A line of the journal: what was done with ``name``, while ``before`` was current."""

    time: str
    action: Action
    name: str
    before: str | None
    reason: str

    def __str__(self) -> str:
        if self.action == "refused":
            return f"{self.reason} That is not clearly better, so {self.before} stays current."
        return f"{self.reason} {self.name} is now current.".lstrip()


@dataclass(frozen=True)
class ModelComparison:
    """RMS errors over all joints, each of the present calibration and then of the new one."""

    duration_s: float
    full_deg: Floats
    drop_in_deg: Floats

    @property
    def new_is_better(self) -> bool:
        """The full model decides, since the drop-in's own error can hide a small change."""
        better = self.full_deg[1] < PROMOTION.full_ratio * self.full_deg[0]
        return bool(better and self.drop_in_deg[1] < PROMOTION.drop_in_ratio * self.drop_in_deg[0])

    def __str__(self) -> str:
        full, drop_in = (
            "{:.2f}° to {:.2f}°".format(*each) for each in (self.full_deg, self.drop_in_deg)
        )
        return (
            f"On {self.duration_s:.0f} s of held-out motion, the RMS error goes from {full} "
            f"(the drop-in's from {drop_in})."
        )


class History:
    """A folder of calibration folders, none of which is ever overwritten or deleted."""

    def __init__(self, root: PathLike) -> None:
        self.root = Path(root)
        self._link = self.root / CURRENT_NAME

    @property
    def current(self) -> Path | None:
        """The folder in use, under its own name, so that a later switch does not affect it."""
        link = self._link
        if link.is_symlink():
            target = self.root / link.readlink()
            return target if target.is_dir() else None
        folders, journalled = self.folders(), self._last_journalled()
        if (link / MANIFEST_NAME).exists():
            # Of a calibration that was added twice, prefer the one that the journal names.
            folders.sort(key=lambda folder: folder.name != journalled)
            return next((folder for folder in folders if _is_copy(link, folder)), link)
        # Git and some zip tools write a link as a file that holds its target.
        named = link.read_text("utf-8", "replace").strip() if link.is_file() else None
        by_name = {folder.name: folder for folder in folders}
        return next((by_name[name] for name in (named, journalled) if name in by_name), None)

    def folders(self) -> list[Path]:
        found = (path.parent for path in self.root.glob(f"[!.]*/{MANIFEST_NAME}"))
        return sorted(each for each in found if each != self._link and not each.is_symlink())

    def find(self, name: str) -> Path:
        folders = {folder.name: folder for folder in self.folders()}
        if found := self.current if name == CURRENT_NAME else folders.get(name):
            return found
        if name == CURRENT_NAME and folders:
            raise InputError(
                f"{self.root} holds the calibrations {', '.join(folders)}, but none is current. "
                f"Choose one with `sim2real-calib history {self.root} --roll-back NAME`."
            )
        raise InputError(
            f"{self.root} has no calibration '{name}'. It holds {', '.join(folders) or 'none'}."
        )

    def events(self) -> list[Event]:
        """Return the journal, without any line that a crash or a full disk has torn."""
        events = []
        for line in self._read_journal().splitlines():
            with suppress(TypeError, ValueError):
                events.append(Event(**json.loads(line)))
        return events

    def new_folder(self) -> Path:
        """Return a path in the history that is not taken, named for the time."""
        stamp = time.strftime("%Y%m%d_%H%M%S")
        paths = (self.root / (f"{stamp}_{n}" if n else stamp) for n in count())
        return next(path for path in paths if not path.exists())

    def check_can_take(self, folder: Path) -> None:
        """Refuse now what ``offer`` would refuse after a run. The folder need not exist yet."""
        self._check_place(folder.resolve())
        self._check_current_is_known(folder.resolve())

    def offer(self, folder: PathLike, held_out: Sequence[Recording]) -> Event:
        """Add a calibration, and make it current if it is the first or beats the present one.

        A folder from elsewhere is copied. ``held_out`` is as for ``compare_models``.
        """
        offered = Baseline.load(Path(folder))
        folder = offered.folder
        self._check_place(folder)
        with self._locked():
            self._check_current_is_known(folder)
            present = self.current
            if present and not held_out:
                raise InputError(
                    f"{folder} holds no bag to judge it on. With --on, give the bag that it was "
                    "fitted to, whose held-out part is used, or any log that it was not fitted to."
                )
            result = compare_models(StoredFit.load(present), offered, held_out) if present else None
            if folder.parent != self.root.resolve():
                folder = self._copy_in(folder)
            if result and not result.new_is_better:
                return self._record("refused", folder, str(result))
            return self._record("promoted", folder, str(result or ""))

    def roll_back(self, name: str | None = None) -> Event:
        """Make this calibration current, or else the one that the present one replaced."""
        self.find(name or CURRENT_NAME)  # Refuse before the lock creates any file.
        with self._locked():
            folder = self.find(name or self._previous_name())
            Baseline.load(folder)  # A damaged one must not become current.
            return self._record("restored", folder, "")

    def _check_place(self, folder: Path) -> None:
        if (self.root / MANIFEST_NAME).exists():
            raise InputError(
                f"{self.root} is a calibration, and a history is a folder of those. "
                f"Begin one with `sim2real-calib history NEW_FOLDER --add {self.root}`."
            )
        check_free(self.root)
        if self.root.resolve().is_relative_to(folder):
            raise InputError(f"the history {self.root} cannot lie within the calibration {folder}")

    def _check_current_is_known(self, folder: Path) -> None:
        if any(each.resolve() != folder for each in self.folders()):
            self.find(CURRENT_NAME)  # Without one, a new calibration would go in unjudged.

    def _previous_name(self) -> str:
        """Name the calibration that the present one took over from."""
        present, journalled = self.find(CURRENT_NAME).name, self._last_journalled()
        if journalled and journalled != present:  # The journal has lost the last switch.
            return journalled
        own = [each for each in self.events() if each.name == present and each.before != present]
        # One that was refused can only have become current by a roll-back.
        own = [each for each in own if each.action == "promoted"] or own
        if not own or not own[-1].before:
            raise InputError(f"{present} replaced no calibration. Name the one you want.")
        return own[-1].before

    def _last_journalled(self) -> str | None:
        """Name the calibration that was current after the journal's last line."""
        if not (events := self.events()):
            return None
        return events[-1].before if events[-1].action == "refused" else events[-1].name

    def _read_journal(self) -> bytes:
        path = self.root / _JOURNAL_NAME
        try:
            return path.read_bytes() if path.exists() else b""
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error

    def _copy_in(self, folder: Path) -> Path:
        _remove(draft := self.root / ".copying")  # What an interrupted copy left.
        shutil.copytree(folder, draft)
        return draft.rename(self.new_folder())

    def _record(self, action: Action, folder: Path, reason: str) -> Event:
        """Switch to the folder unless it is refused, and say so in the journal."""
        before = present.name if (present := self.current) else None
        event = Event(time.strftime("%Y-%m-%d %H:%M:%S"), action, folder.name, before, reason)
        if action != "refused":
            self._switch_to(folder)
        torn = self._read_journal()[-1:] not in (b"", b"\n")
        with (self.root / _JOURNAL_NAME).open("a", encoding="utf-8") as journal:
            journal.write("\n" if torn else "")
            journal.write(json.dumps(vars(event), ensure_ascii=False) + "\n")
        return event

    def _switch_to(self, folder: Path) -> None:
        draft, replaced = self.root / ".switching", self.root / ".replaced"
        _remove(draft)
        _remove(replaced)
        try:
            draft.symlink_to(folder.name, target_is_directory=True)
        except OSError:  # Windows refuses links to ordinary users, and FAT drives to everyone.
            shutil.copytree(folder, draft)
        try:
            # A rename is atomic, so a reader finds the old calibration or the new, never neither.
            draft.replace(self._link)
        except OSError:  # Nothing replaces a folder in one step, nor a link to one on Windows.
            self._link.rename(replaced)
            draft.rename(self._link)
            _remove(replaced)

    def _repair_link(self) -> None:
        """Make ``current`` lead to a calibration, and hold nothing that a switch would lose."""
        link, present = self._link, self.current
        if link.is_dir() and not link.is_symlink():
            if present and present != link and _is_copy(link, present):
                shutil.copytree(link, present, copy_function=_copy_if_new, dirs_exist_ok=True)
            else:
                kept = link.rename(self.new_folder())
                present = kept if present == link else present
        if present and not link.is_dir():
            self._switch_to(present)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep a monitor and a user from both replacing the same calibration."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock"):
                self._repair_link()
                yield
        except OSError as error:
            raise CalibError(f"cannot write to {self.root}: {error.strerror or error}") from error


def in_use(folder: PathLike) -> Path:
    """Return a history's current calibration, or else the folder itself."""
    folder = Path(folder)
    if (folder / MANIFEST_NAME).exists():
        return folder
    history = History(folder.parent if folder.name == CURRENT_NAME else folder)
    return history.find(CURRENT_NAME) if history.folders() else history.current or folder


def compare_models(
    present: StoredFit, new: StoredFit, logs: Sequence[Recording]
) -> ModelComparison:
    """Score on the held-out segments of logs that have any, and on all of the other logs.

    Raises:
        InputError: Either calibration was fitted to any of that motion.
    """
    if new.base.robot.joint_names != present.base.robot.joint_names:
        raise InputError(f"{new.folder} and {present.folder} are of robots with other joints")
    logs = [replace(log, robot=new.base.robot) for log in logs]
    for fit in new, present:
        _refuse_fitted(fit, logs)
    windows = most_informative(_held_out(new, logs), PROMOTION.most_compared_s)
    errors_rad, free = zip(*(_errors(each, windows) for each in (present, new)), strict=True)
    # What only one of the two takes for a contact is that model's error.
    counted = np.any(free, axis=0)
    if not counted.any():
        raise InputError("the models cannot be compared: no held-out motion is free of contact")
    rms_deg = np.degrees(np.sqrt(np.mean(np.array(errors_rad)[:, :, counted] ** 2, axis=-1)))
    return ModelComparison(duration_s(windows), *rms_deg.T)


def _refuse_fitted(fit: StoredFit, logs: Sequence[Recording]) -> None:
    given = {entry.samples_sha256 for entry in fit.manifest.logs}
    stored = set[int]().union(*(_run_hashes(arm_motion(each)) for each in fit.recordings))
    for log in logs:
        spans_s = _held_out_spans_s(log)
        # A fit spares the held-out segments of a bag that it is given, but not those of its prior.
        if spans_s and digest(log) in given:
            continue
        motion = arm_motion(log)
        scored = [motion.between(*span) for span in spans_s] or [motion]
        if sum(len(stored & _run_hashes(part)) for part in scored) > PROMOTION.run_rows:
            raise InputError(
                f"{log.name} repeats the readings that {fit.folder.name} was fitted to, directly "
                "or through --prior. Judge on a log that neither calibration was fitted to."
            )


def _run_hashes(motion: Motion) -> set[int]:
    """Hash each run of rows in which the arm moves. Stamps are left out, as formats change them."""
    angles_rad = np.hstack([motion.commands_at(motion.time_s), np.nan_to_num(motion.readings)])
    half_ticks = np.round(2 * angles_rad / RAD_PER_TICK).astype(np.int32)
    changes = np.cumsum(np.diff(half_ticks[:, motion.commands.shape[1] :], axis=0).any(axis=1))
    rows = PROMOTION.run_rows
    starts = np.flatnonzero(changes[rows:] - changes[:-rows] >= PROMOTION.run_changes) + 1
    return {hash(half_ticks[row : row + rows].tobytes()) for row in starts}


def _held_out_spans_s(log: Recording) -> list[Span]:
    return [(each.start_s, each.end_s) for each in log.segments if each.role == "held_out"]


def _held_out(new: StoredFit, logs: Sequence[Recording]) -> list[Window]:
    planned = [log for log in logs if _held_out_spans_s(log)]
    others = [log for log in logs if not _held_out_spans_s(log)]
    # Beside the new fit's own motion, a log with other servo settings is refused.
    own = new.recordings
    recordings, motions = screen([*own, *others], len(own))
    windows = [window for window in cut(recordings, motions, len(own)) if window.log >= len(own)]
    for log in planned:
        windows += [window for window in cut(*screen([log], 1), 1) if window.held_out]
    return [replace(window, log=index) for index, window in enumerate(windows)]


def _errors(fit: StoredFit, windows: Sequence[Window]) -> tuple[Floats, Floats]:
    """Return the errors by model, reading and joint, and which readings are free of contact."""
    stiffness = fit.calibration.values["stiffness"]
    errors_rad, free = [], []
    for window in windows:
        angles_rad = replay_fitted(fit.base.model, fit.calibration, window.motion)
        contacts = list(contacts_in(window, angles_rad["full"], RAD_PER_TICK, stiffness))
        errors_rad.append([angles_rad[m] - window.motion.readings for m in ("full", "drop_in")])
        free.append(np.isfinite(window.counted(contacts)))
    return np.concatenate(errors_rad, axis=1), np.concatenate(free)


def _is_copy(copy: Path, folder: Path) -> bool:
    """Tell whether the two hold one calibration. Either may have further files, such as exports."""
    files = (path.relative_to(copy) for path in copy.rglob("*") if path.is_file())
    shared = [name for name in files if (folder / name).exists()]
    return Path(MANIFEST_NAME) in shared and all(
        filecmp.cmp(copy / name, folder / name, shallow=False) for name in shared
    )


def _copy_if_new(source: str, target: str) -> None:
    if not Path(target).exists():
        shutil.copy2(source, target)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
