"""Writes a calibration folder of any model, whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mujoco
import numpy as np

from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.export.mjcf import ASSETS_NAME, write_mjcf
from sim2real_calib.export.report import Document
from sim2real_calib.model.calibration import (
    MANIFEST_NAME,
    MJCF_NAME,
    MOTION_NAME,
    REPORT_NAME,
    RESIDUAL_NAME,
)
from sim2real_calib.model.parameters import Values
from sim2real_calib.model.posterior import SAMPLES_NAME

_NAMES = (ASSETS_NAME, MOTION_NAME, RESIDUAL_NAME, SAMPLES_NAME, REPORT_NAME, MANIFEST_NAME)


def check_free(out: Path, mjcf_name: str = MJCF_NAME) -> None:
    """Refuse, before any work is done, a folder that cannot take a calibration."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {out}: {nearest} is not a folder that you can write to")
    if taken := [name for name in (mjcf_name, *_NAMES) if (out / name).exists()]:
        raise InputError(
            f"{out} already holds {taken[-1]}, which is never overwritten. Choose another folder."
        )


@contextmanager
def publishing(
    out: Path, spec: mujoco.MjSpec, manifest: Document, report: str, samples: Values
) -> Iterator[Path]:
    """Yield a draft of the folder, to add further files to. Then move it all into ``out``."""
    mjcf_name = manifest.get("model", MJCF_NAME)
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=out) as name:
            draft = Path(name)
            write_mjcf(spec, draft / mjcf_name)
            (draft / REPORT_NAME).write_text(report, encoding="utf-8", errors="replace")
            text = json.dumps(manifest, indent=1, allow_nan=False)
            (draft / MANIFEST_NAME).write_text(text, encoding="utf-8")
            np.savez(draft / SAMPLES_NAME, allow_pickle=False, **samples)
            yield draft
            check_free(out, mjcf_name)
            # The manifest arrives last, so that a folder which has it is whole.
            for entry in sorted(draft.iterdir(), key=lambda path: path.name == MANIFEST_NAME):
                entry.rename(out / entry.name)
    except OSError as error:
        raise CalibError(f"cannot write to {out}: {error.strerror}") from error
