"""``align`` through LeRobot and a pseudo-terminal, with a script for the user's hands."""

from types import SimpleNamespace

import numpy as np
import pytest
from lerobot.motors import SerialMotorsBus

from sim2real_calib.arm.bus import LeRobotBus
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.port import threaded_port
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.arm.virtual.wire import Wire
from sim2real_calib.cli.main import main
from sim2real_calib.fit.alignment import POSES_RAD, Alignment

HIDDEN = HiddenArm.from_seed(0).changed(
    joints={"wrist_flex": {"sign": -1}, "gripper": {"sign": -1}}
)
FIRST, SECOND, THIRD = np.nan_to_num(POSES_RAD, nan=1.2)


class HeldArm(VirtualArm):
    """It stays where it is put, as if a hand held it, and notes every write."""

    def __init__(self):
        super().__init__(HIDDEN)
        self.advance_to = lambda _: None
        self.writes = []

    def _refresh_feedback(self):
        VirtualArm.advance_to(self, self.time_s)

    def write(self, *request):
        self.writes.append(request)
        super().write(*request)


@pytest.fixture
def arm():
    return HeldArm()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "alignment.json"


@pytest.fixture
def align(arm, out, tmp_path, monkeypatch, capsys):
    """Runs the command. Each step answers a prompt: a pose, text, an error, or a function."""
    (tmp_path / "arm.json").write_text(arm.calibration.to_json())
    monkeypatch.setattr(SerialMotorsBus, "default_timeout", 10_000)  # ms, for a busy machine.

    def align(*steps):
        script, moves = list(steps), []

        def answer(prompt):
            print(prompt)
            (page,) = out.parent.glob("poses-*.html")
            assert page.read_text().count("<svg") == 9
            if callable(step := script.pop(0)):
                step = step()
            if isinstance(step, BaseException):
                raise step
            if isinstance(step, str):
                return step
            moves[:] = np.atleast_2d(step)
            move(0)
            return ""

        def move(_):
            if moves:
                arm.place(moves.pop(0))

        monkeypatch.setattr("builtins.input", answer)
        monkeypatch.setattr("sim2real_calib.cli.align.time", SimpleNamespace(sleep=move))
        arm.writes.clear()
        with threaded_port(Wire(arm)) as port:
            where = ["--port", port, "--lerobot-calibration", str(tmp_path / "arm.json")]
            status = main(["align", *where, "--out", str(out)])
        assert not script
        assert not arm.writes
        assert not list(out.parent.glob("*.html"))
        return status, " ".join("".join(capsys.readouterr()).split())

    return align


@pytest.mark.parametrize(
    ("steps", "remark"),
    [
        ((FIRST, SECOND, THIRD), "--reversed wrist_flex gripper"),
        (([FIRST, FIRST + 0.05 * np.eye(6)[2]], FIRST, SECOND, THIRD), "elbow_flex moved by"),
        ((FIRST, FIRST, SECOND, THIRD), "disagree on shoulder_pan by 90°"),
        ((THIRD, SECOND, "what?", "1", FIRST, SECOND, THIRD), "type 1 to redo"),
    ],
    ids=["straight through", "moving", "wrong pose", "wrong earlier pose"],
)
def test_the_poses_give_the_hidden_signs_and_offsets(align, out, steps, remark):
    status, text = align(*steps)
    assert status == 0
    assert remark in text
    alignment = Alignment.load(out)
    assert alignment.calibration == HIDDEN.calibration()
    assert alignment.signs == pytest.approx(HIDDEN.column("sign"))
    assert alignment.offsets_rad == pytest.approx(HIDDEN.column("offset_rad"), abs=0.002)


def test_a_loose_cable_costs_only_one_attempt(align, arm, monkeypatch):
    # On the port, silence would last for the whole timeout.
    monkeypatch.setattr(LeRobotBus, "read_feedback", lambda _: SteppedBus(arm).read_feedback())
    unplug, plug = lambda: arm.silent.add(5) or SECOND, lambda: arm.silent.clear() or SECOND
    status, text = align(FIRST, unplug, plug, THIRD)
    assert status == 0
    assert "Check the cable to gripper" in text


def test_a_powered_arm_is_refused_and_stays_powered(align, arm):
    arm.put(1, "Torque_Enable", 1)
    status, text = align()
    assert (status, arm.get(1, "Torque_Enable")) == (1, 1)
    assert "the torque is on in shoulder_lift" in text


def test_another_arms_calibration_is_refused(align, arm):
    arm.put(2, "Homing_Offset", 5)
    status, text = align()
    assert status == 2
    assert "disagrees with what is stored in elbow_flex" in text


@pytest.mark.parametrize("meanwhile", [False, True])
def test_a_file_is_never_overwritten(align, out, meanwhile):
    def create():
        out.parent.mkdir(exist_ok=True)
        out.write_text("precious")
        return THIRD

    if not meanwhile:
        create()
    status, _ = align(FIRST, SECOND, create) if meanwhile else align()
    assert (status, out.read_text()) == (2, "precious")


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 1), (EOFError, 2)])
def test_stopping_early_saves_nothing(align, out, error, status):
    assert align(FIRST, error)[0] == status
    assert not out.exists()
