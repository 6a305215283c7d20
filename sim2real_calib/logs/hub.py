"""Finds a LeRobot data set by its Hub id."""

import os
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from sim2real_calib.errors import InputError
from sim2real_calib.logs.data_set import Info


def find_data_set(repo_id: str) -> Path:
    """Return the folder in which LeRobot recorded it, or else fetch its tables, without videos."""
    home = Path(os.environ.get("HF_LEROBOT_HOME", f"{constants.HF_HOME}/lerobot")).expanduser()
    if (home / repo_id / "meta" / "info.json").is_file():
        return home / repo_id
    Info.load(_download(repo_id, ["meta/info.json"]))  # Refuses before the long download.
    return _download(repo_id, ["meta/info.json", "data/*.parquet"])


def _download(repo_id: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(repo_id, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # Its HTTP library's errors share no root with its own.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"there is no such file or folder, and the Hub gave no such data set ({cause})"
        ) from error
