"""The joint posterior samples that a calibration folder keeps."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from sim2real_calib.errors import InputError
from sim2real_calib.model.parameters import Values

SAMPLES_NAME = "posterior.npz"


def load_samples(folder: str | Path) -> Values:
    """Return the full model's parameters by name, with a row for each sample."""
    return load_arrays(Path(folder) / SAMPLES_NAME)


def load_arrays(path: Path) -> Values:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (BadZipFile, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged") from error
