"""The folder of one arm's calibrations, its journal, and ``current``, which is the one in use.

``current`` is a symbolic link, or a copy of the folder where links are refused, as on Windows.
Copying a history can also turn the link into such a folder, into a small file, or into nothing.
"""

import filecmp
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

from filelock import FileLock

from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.files import PathLike
from sim2real_calib.manifest import MANIFEST_NAME

CURRENT_NAME = "current"
_JOURNAL_NAME = "journal.jsonl"

type Action = Literal["promoted", "refused", "restored"]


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


def in_use(folder: PathLike) -> Path:
    """Return a history's current calibration, or else the folder itself."""
    folder = Path(folder)
    if (folder / MANIFEST_NAME).exists():
        return folder
    history = HistoryFolder(folder.parent if folder.name == CURRENT_NAME else folder)
    return history.find(CURRENT_NAME) if history.folders() else history.current or folder


class HistoryFolder:
    """A folder of calibration folders, none of which is ever overwritten or deleted.

    ``drift.history.History`` decides which of them becomes current.
    """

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
