"""Draws arms from the folder that ``export --to randomisation`` wrote. Needs only MuJoCo 3.3.

arms = Randomisation.load("my_arm/export/randomisation")
model = arms.draw(np.random.default_rng(0))
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Values

FORMAT = 1
FILE_NAME = "randomisation.json"
BAND = (0.05, 0.95)  # The quantiles that bound nine in ten.
_FIELDS = (
    *("actuator_gainprm", "actuator_biasprm", "actuator_dynprm", "actuator_forcerange"),
    *("dof_damping", "dof_frictionloss", "dof_armature", "qpos0", "body_mass", "body_ipos"),
)


def band(members: ArrayLike) -> Floats:
    """Return the bounds, along the first axis, that hold a further member nine times in ten."""
    return np.asarray(np.quantile(np.asarray(members), BAND, axis=0, method="weibull"))


@dataclass(frozen=True)
class Mixture:
    """Normal distributions of z, where a variable is low + (high − low) / (1 + exp(−z))."""

    names: Sequence[str]  # Each variable's parameter. One with a value per joint comes six times.
    bounds: Floats  # A row of low and high for each variable.
    weights: Floats  # These three have an entry for each component.
    means: Floats
    covariances: Floats
    lifting_nm: Floats  # By joint, the least by which the torque limit exceeds the friction.

    def sample(self, random: np.random.Generator, count: int) -> Values:
        """Return the parameters by name, with a row for each arm."""
        chosen = random.choice(len(self.weights), count, p=self.weights / self.weights.sum())
        points = self.means[chosen]
        for index in np.unique(chosen):
            normal = random.standard_normal((np.sum(chosen == index), len(self.names)))
            points[chosen == index] += normal @ self._factors[index].T
        return self.values(points)

    @cached_property
    def _factors(self) -> Floats:
        """NumPy's own sampler would factor a covariance for each arm, and on all cores."""
        variances, axes = np.linalg.eigh(self.covariances)
        return np.asarray(axes * np.sqrt(np.abs(variances))[:, None])

    def values(self, points: Floats) -> Values:
        low, high = self.bounds.T
        columns, names = low + (high - low) / (1 + np.exp(-points)), np.array(self.names)
        values = {name: columns[..., names == name] for name in dict.fromkeys(self.names)}
        least_nm = values["friction"] + self.lifting_nm
        return values | {"torque_limit": np.maximum(values["torque_limit"], least_nm)}


@dataclass(frozen=True)
class Randomisation:
    """The arms that the real one may be.

    Attributes:
        model: The portable model, or a scene that includes it.
        mixture: The distribution of its parameters.
        tip_in_tool_m: Where a payload sits, in the frame of the wrist_roll's body.
        prefix: Of the arm's names in ``model``.
    """

    model: mujoco.MjModel
    mixture: Mixture
    tip_in_tool_m: Floats
    prefix: str = ""

    @classmethod
    def load(
        cls, folder: str | PathLike[str], scene: mujoco.MjModel = None, prefix: str = ""
    ) -> Self:
        """Read an export, to randomise its own so101.xml or a ``scene`` that includes that."""
        path = Path(folder) / FILE_NAME
        try:
            document: Mapping[str, Any] = json.loads(path.read_bytes())
            if document["format"] > FORMAT:
                raise ValueError("its format is newer than this version of sim2real_calib")
            variables, components = document["variables"], document["components"]
            mixture = Mixture(
                names=[each["parameter"] for each in variables],
                bounds=np.array([each["bounds"] for each in variables], float),
                weights=np.array([each["weight"] for each in components], float),
                means=np.array([each["mean"] for each in components], float),
                covariances=np.array([each["covariance"] for each in components], float),
                lifting_nm=np.array(document["lifting_nm"], float),
            )
            model = scene or mujoco.MjModel.from_xml_path(str(path.with_name(SO101.mjcf_path.name)))
            return cls(model, mixture, np.array(document["tip_in_tool_m"], float), prefix)
        except OSError as error:
            raise InputError(
                f"cannot read {path}: {error.strerror}. "
                "`sim2real-calib export DIR --to randomisation` writes DIR/export/randomisation."
            ) from error
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"cannot use {path}: {error}") from error

    def draw(self, random: np.random.Generator) -> mujoco.MjModel:
        """Return a copy of the model, with one arm's values."""
        model = copy.copy(self.model)
        for name, rows in self.fields(random, 1).items():
            getattr(model, name)[:] = rows[0]
        mujoco.mj_setConst(model, mujoco.MjData(model))
        return model

    def fields(self, random: np.random.Generator, count: int) -> Values:
        """Return the model's fields that vary, with a row for each arm, as MJX batches them."""
        model, values = self.model, self.mixture.sample(random, count)
        joints, actuators = self._find_arm()
        fields = {name: np.repeat(getattr(model, name)[None], count, axis=0) for name in _FIELDS}
        stiffness, dofs = values["stiffness"], model.jnt_dofadr[joints]
        fields["actuator_gainprm"][:, actuators, 0] = stiffness * values["goal_scale"]
        fields["actuator_biasprm"][:, actuators, :3] = np.dstack(
            [stiffness * values["goal_bias"], -stiffness, -values["speed_gain"]]
        )
        fields["actuator_dynprm"][:, actuators, 0] = values["goal_lag"]
        fields["actuator_forcerange"][:, actuators] = values["torque_limit"][..., None] * (-1, 1)
        fields["dof_damping"][:, dofs] = values["damping"]
        fields["dof_frictionloss"][:, dofs] = values["friction"]
        fields["dof_armature"][:, dofs] = values["armature"]
        # A link turns by qpos − qpos0, so this moves it and leaves the encoder's reading alone.
        fields["qpos0"][:, model.jnt_qposadr[joints]] -= values["offset"]
        tool = model.jnt_bodyid[joints[SO101.tool_joint]]
        fields["body_mass"][:, tool] += values["payload"][:, 0]
        share = values["payload"] / fields["body_mass"][:, [tool]]
        fields["body_ipos"][:, tool] += share * (self.tip_in_tool_m - model.body_ipos[tool])
        return fields

    def outcomes(
        self, episode: Callable[[mujoco.MjModel], ArrayLike], count: int = 99, seed: int = 0
    ) -> Floats:
        """Run an episode on each of ``count`` arms, and stack what it returns. See ``band``."""
        random = np.random.default_rng(seed)
        return np.array([episode(self.draw(random)) for _ in range(count)], float)

    def _find_arm(self) -> tuple[list[int], list[int]]:
        """Return the ids of the arm's joints and of their actuators."""
        model, kind = self.model, mujoco.mjtObj.mjOBJ_JOINT
        joints = [mujoco.mj_name2id(model, kind, self.prefix + name) for name in SO101.joint_names]
        portable = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT) & (
            model.actuator_dyntype == mujoco.mjtDyn.mjDYN_FILTEREXACT
        )
        driving = {int(model.actuator_trnid[i, 0]): int(i) for i in np.flatnonzero(portable)}
        for name, joint in zip(SO101.joint_names, joints, strict=True):
            if joint not in driving:
                raise InputError(
                    f"the model has no joint {self.prefix + name} with a portable actuator. "
                    "Include the so101.xml from the export's folder, and give its prefix."
                )
        return joints, [driving[joint] for joint in joints]
