"""Writes an SO-101's calibration folder."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sim2real_calib.export.arm_report import render_report
from sim2real_calib.export.manifest import build_manifest
from sim2real_calib.export.publish import publishing
from sim2real_calib.export.report import short_name
from sim2real_calib.export.result import Result
from sim2real_calib.fit.stored import ALIGNMENT_NAME, store_motion
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.calibration import MOTION_NAME


def write_folder(result: Result, out: Path) -> None:
    result = replace(result, recordings=_without_paths(result.recordings))
    # The report is made from the manifest as it is stored, which holds no NumPy scalars.
    manifest = json.loads(json.dumps(build_manifest(result)))
    report = render_report(out.resolve().name, manifest, result)
    with publishing(out, result.spec, manifest, report, result.fit.samples) as draft:
        store_motion(draft / MOTION_NAME, result.recordings[: result.fitted], result.windows)
        # The folder may hold the file that this fit was given.
        if result.known.alignment and not (out / ALIGNMENT_NAME).exists():
            (draft / ALIGNMENT_NAME).write_text(result.known.alignment.to_json(), encoding="utf-8")
        if result.learned and result.learned.residual:
            result.learned.residual.save(draft)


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
