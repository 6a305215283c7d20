"""The node that commands the plan."""

import time
from contextlib import ExitStack

from std_srvs.srv import Trigger

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.control.run import Phase
from sim2real_calib.excitation.designs import find_design
from sim2real_calib.excitation.plan import fit_plan
from sim2real_calib.excitation.player import Freshness, Player
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.topics import JointSample, decode_document
from sim2real_calib.nodes.base import RunNode
from sim2real_calib.safety.description import ArmDescription


class ExcitationNode(RunNode):
    """Fits a plan to the bridge's arm, and plays it once the other nodes are ready."""

    def __init__(self, resources: ExitStack) -> None:
        super().__init__("excitation", resources, (topics.COMMANDS, topics.PLAN))
        self._design = find_design(
            self.setting("plan", "full", "full, or short to try out a set-up.")
        )
        if earlier := self.path("refine", "A calibration to design the plan for instead."):
            self.activity.begin(f"Finding what {earlier} lacks")
            from sim2real_calib.excitation.optimal_design import refined_design  # Slow to import.

            self._design = refined_design(earlier)
            self.activity.end()
        self._awaits_calibration = self.setting(
            "await_calibration",
            False,
            "Begin only once the calibration node has checked its input.",
        )
        self._player: Player | None = None
        self._freshness = Freshness()
        self._phase: Phase | None = None
        self._recording = self._asked_to_park = self._prompted = False
        self._park = self.create_client(Trigger, "park")
        self.subscribe(topics.DESCRIPTION, self._on_description)
        self.subscribe(topics.RUN_STATUS, self._on_status)
        self.subscribe(topics.RECORDING, self._on_recording)
        self.subscribe(topics.CALIBRATION_READY, self._on_calibration_ready)
        # After a stall only the newest reading counts, so that the plan pauses and skips nothing.
        self.subscribe(topics.STATES, self._on_state, depth=1)
        others = ", the calibration node" if self._awaits_calibration else ""
        self.expect(f"the bridge{others} and the recorder")

    def _on_description(self, data: bytes) -> None:
        if self._player is None:
            self.activity.update("Checking the plan against this arm")
            plan = fit_plan(self._design, ArmDescription.from_document(decode_document(data)))
            self._player = Player(plan, self.publish)
            self.activity.end()
            self.log.info(plan.briefing())

    def _on_status(self, data: bytes) -> None:
        self._phase = Phase(decode_document(data)["phase"])
        self.finished |= self._phase.final

    def _on_recording(self, data: bytes) -> None:
        self._recording = decode_document(data)["state"] == "open"

    def _on_calibration_ready(self, _: bytes) -> None:
        self._awaits_calibration = False

    def _on_state(self, data: bytes) -> None:
        state = JointSample.decode(data)
        # Another node's message must not pace the plan before the bridge notices that node.
        if state.joints != JOINTS or len(state.duty) != len(JOINTS):
            return
        if not self._freshness.is_fresh(state.stamp_ns, time.monotonic_ns()):
            return
        if self._awaits_calibration or not (self._player and self._phase and self._recording):
            return
        if self._phase is Phase.WAITING and not self._prompted:
            self._prompted = True
            service = self.resolve_service_name("start")
            self.log.info(f"To begin, run: ros2 service call {service} std_srvs/srv/Trigger")
        if not self._phase.commanded:
            self.activity.end()
            return
        command = self._player.command(state.stamp_ns)
        self.publish(topics.COMMANDS, command.encode())
        if not self._player.done:
            self.activity.update(self._player.progress)
        elif not self._asked_to_park and self._park.service_is_ready():
            self._asked_to_park = True
            self._park.call_async(Trigger.Request())
