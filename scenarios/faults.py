"""The faults, and how a run must end after each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import QUIRKS
from sim2real_calib.control.run import Phase
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample
from sim2real_calib.safety.description import Workspace
from sim2real_calib.safety.monitor import Stop

type Injection = Callable[[SimulatedRun], object]


@dataclass(frozen=True)
class Fault:
    """Something that happens while the arm moves.

    Attributes:
        inject: Brings it about.
        cause: A pattern for the first cause. Empty if the run must complete.
        ending: The last phase.
        quirks: Those of the arm.
    """

    inject: Injection
    cause: str
    ending: Phase = Phase.PARKED
    quirks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Flaw:
    """Something that is wrong from the start, so that the arm must be refused."""

    cause: str
    spoil: Callable[[VirtualArm], object] = lambda _: None
    hidden: dict[str, Any] = field(default_factory=dict)
    workspace: Workspace = field(default_factory=Workspace)


def jam(run: SimulatedRun, servo: int) -> None:
    run.bus.arm.jam(servo)


def _snag_pan(run: SimulatedRun) -> None:
    run.bus.arm.model.jnt_range[0] = run.bus.arm.model_rad[0] + np.array([-0.02, 0.02])


def _load(run: SimulatedRun) -> None:
    run.bus.arm.data.body("payload").xfrc_applied[2] = -4.0


def _commander(change: Callable[[JointSample], JointSample | None]) -> Injection:
    def inject(run: SimulatedRun) -> None:
        def command(sample: JointSample) -> None:
            if changed := change(sample):
                deliver(changed)

        deliver = run.bridge.command
        run.bridge.command = command  # type: ignore[method-assign, assignment]

    return inject


def _positions(change: Callable[[Any], Any]) -> Injection:
    return _commander(lambda sample: replace(sample, position_rad=change(sample.position_rad)))


def _stamps(shift_s: float) -> Injection:
    return _commander(lambda s: replace(s, stamp_ns=s.stamp_ns + round(shift_s * NS_PER_S)))


def _backwards_stamps(run: SimulatedRun) -> None:
    start_ns = run.now_ns()
    _commander(lambda s: replace(s, stamp_ns=start_ns - (s.stamp_ns - start_ns) // 10))(run)


def _hiccup(run: SimulatedRun, duration_s: float, every_s: float = math.inf) -> None:
    """Keep the readings from the player, as if its process did not run."""
    start_s, answer, deliver = run.bus.now(), run.player.command, run.bridge.command

    def command(read_ns: int) -> JointSample | None:
        return None if (run.bus.now() - start_s) % every_s < duration_s else answer(read_ns)

    run.player.command = command  # type: ignore[method-assign, assignment]
    run.bridge.command = lambda sample: sample and deliver(sample)  # type: ignore[method-assign, assignment]


def _lose_commands(run: SimulatedRun, duration_s: float) -> None:
    """The player goes on unheard, like a commander that keeps to the clock."""
    until_s = run.bus.now() + duration_s
    _commander(lambda sample: sample if run.bus.now() > until_s else None)(run)


def _stall_in(run: SimulatedRun, transfer: str) -> None:
    """Stall for 2 s, between the next such transfer's stamp and the transfer itself."""
    usual = getattr(run.bus, transfer)

    def stall(*arguments: object) -> object:
        setattr(run.bus, transfer, usual)
        run.bus.sleep(2)
        return usual(*arguments)

    setattr(run.bus, transfer, stall)


def _hiccup_then(fault: Injection) -> Injection:
    def inject(run: SimulatedRun) -> None:
        _hiccup(run, 2)
        cycles = iter(run)
        while not run.bridge.run.paused:
            next(cycles)
        fault(run)

    return inject


def _steer(run: SimulatedRun, target_rad: list[float]) -> None:
    """Take over, and head slowly for a pose."""
    pose_rad = run.bus.arm.calibration.to_rad(run.bus.arm.drives["goal"])

    def towards(_: object) -> object:
        gap_rad = target_rad - pose_rad
        pose_rad[:] += gap_rad * min(1, 0.008 / max(np.abs(gap_rad).max(), 1e-9))
        return pose_rad.copy()

    _positions(towards)(run)


def _garble(run: SimulatedRun, every: int) -> None:
    def read() -> Any:  # noqa: ANN401
        run.bus.arm.garbled += round(run.bus.now() * run.bridge.arm.rate_hz) % every == 0
        return read_feedback()

    read_feedback = run.bus.read_feedback
    run.bus.read_feedback = read  # type: ignore[method-assign]


def _voltage_spike(run: SimulatedRun) -> None:
    supplies_v = run.bus.arm.drives["supply_v"]
    usual_v, supplies_v[:] = supplies_v.copy(), 17.8
    run.bus.sleep(0.001)
    run.bridge.cycle()
    supplies_v[:] = usual_v


def _interrupt_twice(run: SimulatedRun) -> None:
    run.bridge.run.interrupt(insisted=False)
    run.bridge.run.interrupt(insisted=True)


def _drive(name: str, servos: int | slice, value: float) -> Injection:
    return lambda run: run.bus.arm.drives[name].__setitem__(servos, value)


_ALL = slice(None)
_HOLDS = Phase.HOLDING
_BLOCKED = "(stalled|has a tracking error)"

FAULTS = {
    **{
        f"{joint} jams": Fault(partial(jam, servo=servo), f"{joint} {_BLOCKED}", _HOLDS)
        for servo, joint in enumerate(JOINTS)
    },
    "the gripper jams, and overloads would latch": Fault(
        partial(jam, servo=5), f"gripper {_BLOCKED}", _HOLDS, ("overload_latches",)
    ),
    "a cable snags pan": Fault(_snag_pan, f"shoulder_pan {_BLOCKED}", _HOLDS),
    "a hand twists the roll": Fault(
        lambda run: run.bus.arm.data.qfrc_applied.put(4, 1.2), f"wrist_roll {_BLOCKED}", _HOLDS
    ),
    "it lifts an undeclared 0.4 kg": Fault(_load, f"(lift|flex) {_BLOCKED}", _HOLDS),
    "a motor loses its strength": Fault(
        _drive("resistance_ohm", 0, 1000), f"shoulder_pan {_BLOCKED}", _HOLDS
    ),
    "a servo gets hot": Fault(_drive("temperature_c", 1, 67), "shoulder_lift is hot"),
    "a servo overheats": Fault(_drive("temperature_c", 4, 80), "wrist_roll .*alarm: heat", _HOLDS),
    "the supply sags": Fault(_drive("supply_v", _ALL, 6.5), "supply voltage went"),
    "a servo's voltage is too high": Fault(_drive("supply_v", 3, 16), "alarm: voltage", _HOLDS),
    "one voltage reading is wild": Fault(_voltage_spike, ""),
    "an encoder slips": Fault(
        lambda run: run.bus.arm.shift_encoder(4, 600), "wrist_roll's encoder jumped", _HOLDS
    ),
    "an encoder crosses its seam": Fault(
        lambda run: run.bus.arm.shift_encoder(4, 2300), "wrist_roll's encoder jumped", _HOLDS
    ),
    "a servo falls silent": Fault(lambda run: run.bus.arm.silent.add(2), "elbow_flex", _HOLDS),
    "the cable is pulled": Fault(
        lambda run: run.bus.arm.silent.update(range(6)), "no servo answers", _HOLDS
    ),
    "one reply in 200 is corrupt": Fault(partial(_garble, every=200), ""),
    "one reply in 3 is corrupt": Fault(partial(_garble, every=3), "bus is lost", _HOLDS),
    "20 replies in a row are corrupt": Fault(partial(_garble, every=1), "bus is lost", _HOLDS),
    "the host stalls for 2 s": Fault(lambda run: run.bus.sleep(2), ""),
    "the host stalls for 6 s": Fault(lambda run: run.bus.sleep(6), "did not run", _HOLDS),
    "the host stalls for 0.15 s": Fault(lambda run: run.bus.sleep(0.15), ""),
    "the host stalls in a read": Fault(partial(_stall_in, transfer="read_feedback"), ""),
    "the host stalls in a write": Fault(partial(_stall_in, transfer="write_goals"), ""),
    "the commander stalls for 0.3 s": Fault(partial(_hiccup, duration_s=0.3), ""),
    "the commander stalls for 4 s": Fault(partial(_hiccup, duration_s=4), ""),
    "the commander stalls every 4 s": Fault(partial(_hiccup, duration_s=0.4, every_s=4), ""),
    # Late in the plan, enough unbroken motion has been recorded for the run to go on.
    "the commander stalls in every second": Fault(
        partial(_hiccup, duration_s=0.4, every_s=1), "too busy|^$"
    ),
    "the commander stalls for 6 s": Fault(partial(_hiccup, duration_s=6), "commander fell silent"),
    "0.3 s of commands are lost": Fault(partial(_lose_commands, duration_s=0.3), ""),
    "a servo gets hot in a pause": Fault(_hiccup_then(_drive("temperature_c", 1, 67)), "is hot"),
    "the emergency stop in a pause": Fault(
        _hiccup_then(lambda run: run.bridge.run.stop(Stop("Stop."))), "Stop", _HOLDS
    ),
    "the commander dies": Fault(_commander(lambda _: None), "commander fell silent"),
    "a command is not finite": Fault(_positions(lambda rad: rad * np.nan), "not finite"),
    "a command lacks a joint": Fault(_positions(lambda rad: rad[:5]), "one position for each"),
    "a command has an unknown joint": Fault(
        _commander(lambda s: replace(s, joints=(*JOINTS[:5], "jaw"))), "one position for each"
    ),
    "commands are in degrees": Fault(_positions(np.degrees), "beyond the limits"),
    "a command jumps": Fault(_positions(lambda rad: rad + 1.5 * np.eye(6)[4]), "roll would jump"),
    "stamps are stale": Fault(_stamps(-3), "stale"),
    "stamps are in the future": Fault(_stamps(60), "ahead of the bridge's clock"),
    "stamps run backwards": Fault(_backwards_stamps, "out of order"),
    "commands head for the table": Fault(
        partial(_steer, target_rad=[0, 1.2, 0.3, 0.3, 0, 0]), "could hit the"
    ),
    "commands head for the arm's own base": Fault(
        partial(_steer, target_rad=[0, -0.6, 1.55, 1.6, 0, 0]), "could hit the"
    ),
    "the emergency stop": Fault(lambda run: run.bridge.run.stop(Stop("Stop.")), "Stop", _HOLDS),
    "Ctrl+C": Fault(lambda run: run.bridge.run.interrupt(insisted=False), "interrupted"),
    "Ctrl+C twice": Fault(_interrupt_twice, "interrupted", _HOLDS),
    **{
        f"Ctrl+C, with {quirk}": Fault(
            lambda run: run.bridge.run.interrupt(insisted=False), "interrupted", quirks=(quirk,)
        )
        for quirk in QUIRKS
    },
}


def _count_turns(arm: VirtualArm) -> None:
    arm.put(4, "Phase", 28)
    arm.shift_encoder(4, 4161 - arm.get(4, "Present_Position"))


FLAWS = {
    "a servo is silent": Flaw("no answer from wrist_roll", lambda arm: arm.silent.add(4)),
    "only USB powers it": Flaw("voltage is 4.2 V", lambda arm: arm.drives["supply_v"].fill(4.2)),
    "7.4 V servos on 12 V": Flaw(
        "alarm: voltage", lambda arm: arm.drives["supply_v"].fill(12), {"supply_v": 7.4}
    ),
    "a servo is hot": Flaw("elbow_flex is hot", lambda a: a.drives["temperature_c"].put(2, 62)),
    "wheel mode": Flaw("wrist_flex is in mode 1", lambda arm: arm.put(3, "Operating_Mode", 1)),
    "writes are not acknowledged": Flaw(
        "elbow_flex does not acknowledge", lambda arm: arm.put(2, "Response_Status_Level", 0)
    ),
    "no gain": Flaw("gripper has a gain", lambda arm: arm.put(5, "P_Coefficient", 0)),
    "another arm's file": Flaw("disagrees .*shoulder_lift", lambda a: a.put(1, "Homing_Offset", 5)),
    "the roll is at its seam": Flaw(
        "wrist_roll reads 4090 .*seam",
        lambda arm: arm.shift_encoder(4, 4090 - arm.get(4, "Present_Position")),
    ),
    "the roll counts turns": Flaw("wrist_roll reads 4161", _count_turns),
    "the arm is not folded": Flaw("Fold the arm", lambda arm: arm.place(np.zeros(6))),
    "the gripper points up": Flaw(
        "wrist_flex is at", lambda arm: arm.place(arm.hidden.rest_model_rad - 1.1 * np.eye(6)[3])
    ),
    **{
        f"{joint} is reversed": Flaw(
            f"{joint} .*counts backwards", hidden={"joints": {joint: {"sign": -1}}}
        )
        for joint in [JOINTS[index] for index in SO101.gravity_loaded]
    },
    "the payload is too heavy for 5 V": Flaw(
        "of the torque", hidden={"supply_v": 5, "p_gain": 64}, workspace=Workspace(payload_kg=0.3)
    ),
    "the table is too high": Flaw("hit the table", workspace=Workspace(table_height_m=0.15)),
    "the tool is too long": Flaw("hit the table", workspace=Workspace(tool_length_m=0.4)),
    "the box is too small": Flaw(
        "leave the keep-in box", workspace=Workspace(keep_in_m=(-0.2, 0.2, -0.2, 0.2, 0.3))
    ),
}
