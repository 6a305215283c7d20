"""The content of randomisation.json. docs/training.md describes it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.export.targets.ensemble import judge_band
from sim2real_calib.export.targets.source import Source
from sim2real_calib.model.parameters import Parameter
from sim2real_calib.randomisation import FORMAT, Randomisation, band

_RANGE_DRAWS = 20_000
_SCORED_ARMS = 39
"""The band of so many lies between the second and the last but one."""


def describe_mixture(
    arms: Randomisation, components: Sequence[str], parameters: Mapping[str, Parameter]
) -> dict[str, Any]:
    mixture = arms.mixture
    draws = mixture.sample(np.random.default_rng(0), _RANGE_DRAWS)
    owners = [joint for rows in draws.values() for joint in _owners(rows.shape[1])]
    ranges = np.hstack([band(rows) for rows in draws.values()]).T.round(6)
    return {
        "format": FORMAT,
        "variables": [
            {
                "parameter": name,
                "joint": owners[index],
                "unit": parameters[name].unit,
                "range": ranges[index].tolist(),
                "bounds": mixture.bounds[index].tolist(),
            }
            for index, name in enumerate(mixture.names)
        ],
        "lifting_nm": mixture.lifting_nm.tolist(),
        "tip_in_tool_m": arms.tip_in_tool_m.tolist(),
        "components": [
            {
                "name": name,
                "weight": mixture.weights[index],
                "mean": mixture.means[index].tolist(),
                "covariance": mixture.covariances[index].tolist(),
            }
            for index, name in enumerate(components)
        ],
    }


def score_band(source: Source, arms: Randomisation) -> dict[str, float]:
    """Replay the held-out motion on drawn arms in MuJoCo, and judge their band on five joints."""
    members_rad = arms.outcomes(
        lambda model: np.concatenate([r.predicted_rad["model"] for r in source.replays(model)]),
        _SCORED_ARMS,
    )
    readings_rad = np.concatenate([w.counted(source.bench.exclusions) for w in source.held_out])
    coverage, width_rad = np.nanmean(judge_band(members_rad, readings_rad)[..., :-1], axis=(1, 2))
    return {"coverage": float(coverage), "width_deg": float(np.degrees(width_rad))}


def _owners(count: int) -> Sequence[str | None]:
    return JOINTS if count > 1 else [None]
