"""A dry run: the checked plan as one page of plots and an animation, which opens offline."""

import itertools
import os
from pathlib import Path

import mujoco
import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sim2real_calib.arm.driver import Driver
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.control.bridge import Bridge, BridgeSettings, steady_clock
from sim2real_calib.errors import InputError
from sim2real_calib.excitation.plan import STEP_S, Design, Plan, fit_plan
from sim2real_calib.files import replacing
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.route import assumed_frames, build_scene
from sim2real_calib.safety.statics import Statics

_TITLE = b"<title>The plan for your SO-101</title>"
_ROWS_PER_FRAME = 8
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


def dry_run(driver: Driver, settings: BridgeSettings, design: Design, out: Path) -> str:
    """Make every check, write the page beside ``out``, and return what to tell the user."""
    arm = Bridge(driver, settings, steady_clock(), lambda *_: None).arm
    plan = fit_plan(design, arm)
    page = out if out.suffix == ".html" else Path(f"{out}.html")
    try:
        if os.path.lexists(page) and not _is_preview(page):
            raise InputError(f"cannot create {page}: it exists, and is no earlier plan")
        page.parent.mkdir(parents=True, exist_ok=True)
        with replacing(page) as file:
            file.write(render_plan(plan, arm))
    except OSError as error:
        raise InputError(f"cannot create {page}: {error.strerror}") from error
    return "\n".join([*arm.notes, plan.briefing(), f"Nothing has moved. The plan is in {page}."])


def _is_preview(page: Path) -> bool:
    """An earlier preview may be replaced, because a set-up takes several dry runs to get right."""
    if not page.is_file():
        return False
    with page.open("rb") as file:
        return _TITLE in file.read(500)


def render_plan(plan: Plan, arm: ArmDescription) -> str:
    angles_rad = np.concatenate([piece.angles_rad for piece in plan.pieces])[::_ROWS_PER_FRAME]
    names = [piece.name for piece in plan.pieces]
    rows = np.cumsum([len(piece.angles_rad) for piece in plan.pieces])
    model = build_scene(arm.workspace, 0, 0)
    data, frames = mujoco.MjData(model), []
    for pose_rad in assumed_frames(arm).arm_to_model(angles_rad):
        data.qpos = pose_rad
        mujoco.mj_kinematics(model, data)
        frames.append(np.hstack([data.xpos, data.xquat]).round(3).tolist())
    boxes = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_BOX).tolist()
    content = {
        "step_s": STEP_S * _ROWS_PER_FRAME,
        "pieces": list(zip(names, (rows * STEP_S).tolist(), strict=True)),
        "angles_deg": np.degrees(angles_rad.T).round(1).tolist(),
        "limits_deg": np.degrees([arm.envelope.low_rad, arm.envelope.high_rad]).T.tolist(),
        "frames": frames,
        "boxes": [(int(model.geom_bodyid[box]), _corners_m(model, box)) for box in boxes],
        "table_m": arm.workspace.table_height_m,
        "keep_in_m": arm.workspace.keep_in_m,
    }
    loader = FileSystemLoader(Path(__file__).parent)
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    shares = Statics(arm).lifting_share(angles_rad).max(axis=0)
    return pages.get_template("preview.html").render(
        briefing=plan.briefing(), arm=arm, joints=zip(JOINTS, shares, strict=True), plan=content
    )


def _corners_m(model: mujoco.MjModel, box: int) -> list[list[float]]:
    """Return a box's corners in its body's frame, with whose axes every box is aligned."""
    return list((model.geom_pos[box] + _CORNERS * model.geom_size[box]).round(4).tolist())
