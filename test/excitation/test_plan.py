from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.excitation.designs import DESIGNS
from sim2real_calib.excitation.plan import fit_plan
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.safety.description import Workspace
from sim2real_calib.safety.preflight import RefusalError
from sim2real_calib.safety.route import Clearance, Route


@pytest.fixture(scope="module")
def arm():
    return SimulatedRun(VirtualArm(HiddenArm.from_seed(0)), "short").bridge.arm


@pytest.mark.parametrize("design", DESIGNS.values())
def test_a_plan_leads_from_rest_to_rest_within_the_envelope(arm, design):
    plan = fit_plan(design, arm)
    angles_rad = np.concatenate([piece.angles_rad for piece in plan.pieces])
    assert plan.duration_s <= 100
    assert plan.scale == 1
    assert angles_rad[[0, -1]] == pytest.approx(np.array([arm.rest_rad] * 2))
    assert arm.envelope.clip(angles_rad) == pytest.approx(angles_rad)
    for before, after in zip(plan.pieces, plan.pieces[1:], strict=False):
        assert after.angles_rad[0] == pytest.approx(before.angles_rad[-1], abs=1e-9)
    if design is not DESIGNS["probe"]:  # It is never fitted, so it measures no repeatability.
        first, second = (piece.angles_rad for piece in plan.pieces if piece.role == "repeat")
        assert (first == second).all()
        assert {piece.role for piece in plan.pieces} == {"transit", "fit", "repeat", "held_out"}


def test_there_is_a_way_back_from_all_over_the_plan(arm):
    route, plan = Route(arm), fit_plan(DESIGNS["full"], arm)
    poses_rad = np.concatenate([piece.angles_rad for piece in plan.pieces])[::97]
    assert all(route.way_back(pose_rad) for pose_rad in poses_rad)


def test_a_narrow_range_shrinks_the_plan(arm):
    servos = replace(arm.servos, half_range_rad=np.append(arm.servos.half_range_rad[:5], 0.3835))
    rest_rad = np.append(arm.rest_rad[:5], -0.3)
    assert fit_plan(DESIGNS["full"], replace(arm, servos=servos, rest_rad=rest_rad)).scale < 1


def test_the_briefing_states_the_limits_in_force(arm):
    workspace = Workspace(-0.05, 0.02, 0.12, (-0.45, 0.55, -0.5, 0.6, 0.65), pan_zero_rad=0.0)
    assert (
        "table height -0.05 m; tool length 0.02 m; payload 0.12 kg; keep-in box back -0.45, "
        "front 0.55, right -0.5, left 0.6, top 0.65 m; pan zero 0 rad."
    ) in fit_plan(DESIGNS["short"], replace(arm, workspace=workspace)).briefing()
    assert "keep-in box none; pan zero unknown." in fit_plan(DESIGNS["short"], arm).briefing()


def test_a_table_in_the_way_refuses_the_plan(arm):
    with pytest.raises(RefusalError, match="could hit the table"):
        fit_plan(DESIGNS["full"], replace(arm, workspace=Workspace(table_height_m=0.12)))


def test_a_lopsided_box_is_trusted_only_once_pan_is_known(arm):
    box_m = (-0.45, 0.55, -0.2, 0.55, 0.65)
    arm = replace(arm, rest_rad=arm.rest_rad - 0.8 * np.eye(6)[0])  # Turned to its left.
    known = Workspace(keep_in_m=box_m, pan_zero_rad=0.0)
    assert fit_plan(DESIGNS["short"], replace(arm, workspace=known)).scale == 1
    with pytest.raises(RefusalError, match="leave the keep-in box"):
        fit_plan(DESIGNS["short"], replace(arm, workspace=Workspace(keep_in_m=box_m)))


def test_a_short_sweep_of_pan_leaves_its_zero_in_more_doubt(arm):
    short_rad = np.append(np.radians(70), arm.servos.half_range_rad[1:])  # As one owner has it.
    boxed = replace(arm, workspace=Workspace(keep_in_m=(-0.45, 0.55, -0.28, 0.28, 0.65)))
    level_rad = np.zeros((1, 6))
    assert not Clearance(boxed).wall(level_rad)
    doubted = replace(boxed, servos=replace(arm.servos, half_range_rad=short_rad))
    assert "keep-in box" in Clearance(doubted).wall(level_rad)


def test_a_payload_shrinks_the_plan_on_a_weak_supply_only(arm):
    loaded = replace(arm, workspace=Workspace(payload_kg=0.06))
    weak, strong = (fit_plan(DESIGNS["full"], replace(loaded, supply_v=v)).scale for v in (5, 12))
    assert weak < strong


@pytest.mark.parametrize(
    "hidden",
    [
        HiddenArm.from_seed(1, np.radians(15)).changed(supply_v=5.0, p_gain=16, payload_kg=0),
        HiddenArm.from_seed(2).changed(supply_v=12.0, joints={"elbow_flex": {"sign": -1}}),
    ],
    ids=["weak, with large offsets", "strong, with a reversed elbow"],
)
def test_the_full_plan_touches_nothing_and_raises_no_stop(hidden):
    run = SimulatedRun(VirtualArm(hidden))
    touching = {run.player.activity for _ in run if run.bus.arm.data.ncon}
    assert all(activity.endswith(" rest") for activity in touching)
    assert not run.bridge.run.causes
