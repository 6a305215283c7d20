"""Writes a calibration folder, whole or not at all."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.export.manifest import build_manifest
from sim2real_calib.export.mjcf import ASSETS_NAME, write_mjcf
from sim2real_calib.export.report import render_report
from sim2real_calib.export.result import Result
from sim2real_calib.fit.stored import ALIGNMENT_NAME, MOTION_NAME, store_motion
from sim2real_calib.model.calibration import MANIFEST_NAME, MJCF_NAME, REPORT_NAME
from sim2real_calib.model.posterior import SAMPLES_NAME

_NAMES = (ASSETS_NAME, MOTION_NAME, SAMPLES_NAME, MJCF_NAME, REPORT_NAME, MANIFEST_NAME)
"""In the order of their arrival: a folder with the last has them all."""


def check_free(out: Path) -> None:
    """Refuse, before any work is done, a folder that cannot take a calibration."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {out}: {nearest} is not a folder that you can write to")
    if taken := [name for name in _NAMES if (out / name).exists()]:
        raise InputError(
            f"{out} already holds {taken[-1]}, which is never overwritten. Choose another folder."
        )


def write_folder(result: Result, out: Path) -> None:
    manifest = build_manifest(result)
    report = render_report(out.resolve().name, manifest, result)
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=out) as name:
            draft = Path(name)
            write_mjcf(result.spec, draft / MJCF_NAME)
            (draft / REPORT_NAME).write_text(report, encoding="utf-8", errors="replace")
            (draft / MANIFEST_NAME).write_text(json.dumps(manifest, indent=1, allow_nan=False))
            np.savez(draft / SAMPLES_NAME, allow_pickle=False, **result.fit.samples)
            store_motion(draft / MOTION_NAME, result.recordings[: result.fitted], result.windows)
            # The folder may hold the file that this fit was given.
            if result.known.alignment and not (out / ALIGNMENT_NAME).exists():
                (draft / ALIGNMENT_NAME).write_text(result.known.alignment.to_json())
            check_free(out)
            for entry in (ALIGNMENT_NAME, *_NAMES):
                if (draft / entry).exists():
                    (draft / entry).rename(out / entry)
    except OSError as error:
        raise CalibError(f"cannot write to {out}: {error.strerror}") from error
