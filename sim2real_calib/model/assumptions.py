"""A user's own priors, from YAML."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.errors import InputError
from sim2real_calib.model.calibration import MANIFEST_NAME, read_manifest
from sim2real_calib.model.parameters import Parameter
from sim2real_calib.model.priors import FULL
from sim2real_calib.model.yaml_file import read_entries

type Assumptions = Mapping[tuple[str, str], tuple[float, float]]
"""A value and its standard deviation, by joint (empty for all of them) and parameter."""

_PARAMETERS = {parameter.name: parameter for parameter in FULL}


def read_assumptions(path: Path) -> Assumptions:
    """Read lines such as ``payload: {value: 0.05, sigma: 0.002}``, in calibration.json's units."""
    return dict(read_entries(path, "payload: {value: 0.05, sigma: 0.002}", _parse))


def describe_assumptions(assumptions: Assumptions) -> dict[str, dict[str, float]]:
    """Return the entries as a user would write them, for calibration.json."""
    return {
        ".".join(filter(None, key)): {"value": value, "sigma": sigma}
        for key, (value, sigma) in assumptions.items()
    }


def stored_assumptions(folder: Path) -> Assumptions:
    """Return the priors that a calibration was fitted with."""
    manifest = read_manifest(folder)
    try:
        entries = manifest.get("assumptions") or dict(_from_results(manifest))
        return dict(_parse(key, entry) for key, entry in entries.items())
    except (InputError, AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / MANIFEST_NAME} does not say what was assumed ({error}). Give --assume."
        ) from error


def _from_results(manifest: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, float]]]:
    """Stand in for priors of which only the names were stored, with what was fitted under them.

    The sigma is twice the result's, since the motion behind it is about to be counted again.
    """
    for key in manifest.get("assumed", ()):
        joint, _, name = key.rpartition(".")
        if name in manifest["parameters"]:
            results = {name: manifest["parameters"][name]}
        else:
            joints = [joint] if joint else JOINTS
            results = {f"{j}.{name}": manifest["joints"][j]["parameters"][name] for j in joints}
        for own_key, result in results.items():
            yield own_key, {"value": result["value"], "sigma": (result["high"] - result["low"]) / 2}


def assume(priors: Mapping[str, Parameter], assumptions: Assumptions) -> dict[str, Parameter]:
    """Return the priors with these in place. One joint's entry overrides that for all."""
    priors = dict(priors)
    for (joint, name), (value, sigma) in sorted(assumptions.items()):
        entries = (
            np.array(JOINTS) == joint if joint else np.full(len(priors[name].covariance), True)
        )
        priors[name] = priors[name].assumed(value, sigma, entries)
    return priors


def _parse(key: str, entry: object) -> tuple[tuple[str, str], tuple[float, float]]:
    joint, _, name = key.rpartition(".")
    if name not in _PARAMETERS:
        raise InputError(f"'{name}' is not one of {', '.join(_PARAMETERS)}")
    parameter = _PARAMETERS[name]
    if joint and (joint not in JOINTS or parameter.own_spread is None):
        raise InputError(f"'{joint}' is not a joint with a {name} of its own")
    try:
        if not isinstance(entry, dict) or entry.keys() != {"value", "sigma"}:
            raise ValueError
        value, sigma = float(entry["value"]), float(entry["sigma"])
    except (TypeError, ValueError):
        raise InputError(f"{key} needs two numbers, as in {{value: 0.5, sigma: 0.1}}") from None
    if not (parameter.low < value < parameter.high and 0 <= sigma < parameter.high - parameter.low):
        raise InputError(
            f"{key} must lie between {parameter.low} and {parameter.high} {parameter.unit}, with a "
            "sigma from 0 up to that range's width"
        )
    return (joint, name), (value, sigma)
