"""Calibrate a MuJoCo model of an SO-101 arm, or of any rig, from its own motion.

docs/python.md describes the names below. Each is imported when it is first used, so that importing
the package costs nothing. ``fit_servos`` and ``fit_mjcf`` are the functions ``calibrate`` and
``identify``, whose own names belong to their modules here.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

_HOMES = {
    "CalibError": "errors:CalibError",
    "Calibration": "model.calibration:Calibration",
    "FitResult": "results.fit_result:FitResult",
    "InputError": "errors:InputError",
    "Joint": "arm.robot:Joint",
    "JointMap": "model.joint_map:JointMap",
    "Objective": "mjcf_fit.objective:Objective",
    "Randomisation": "randomisation:Randomisation",
    "ReadOptions": "logs.options:ReadOptions",
    "Recording": "logs.recording:Recording",
    "Robot": "arm.robot:Robot",
    "Servos": "model.full:Servos",
    "Unknown": "mjcf_fit.model:Unknown",
    "fit_mjcf": "identify:identify",
    "fit_servos": "calibrate:calibrate",
    "read_log": "logs.read:read_log",
}

if TYPE_CHECKING:
    from sim2real_calib.arm.robot import Joint as Joint
    from sim2real_calib.arm.robot import Robot as Robot
    from sim2real_calib.calibrate import calibrate as _calibrate
    from sim2real_calib.errors import CalibError as CalibError
    from sim2real_calib.errors import InputError as InputError
    from sim2real_calib.identify import identify as _identify
    from sim2real_calib.logs.options import ReadOptions as ReadOptions
    from sim2real_calib.logs.read import read_log as read_log
    from sim2real_calib.logs.recording import Recording as Recording
    from sim2real_calib.mjcf_fit.model import Unknown as Unknown
    from sim2real_calib.mjcf_fit.objective import Objective as Objective
    from sim2real_calib.model.calibration import Calibration as Calibration
    from sim2real_calib.model.full import Servos as Servos
    from sim2real_calib.model.joint_map import JointMap as JointMap
    from sim2real_calib.randomisation import Randomisation as Randomisation
    from sim2real_calib.results.fit_result import FitResult as FitResult

    fit_servos, fit_mjcf = _calibrate, _identify
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return resolve_name(f"{__name__}.{_HOMES[name]}")

    def __dir__() -> list[str]:
        return list(_HOMES)
