"""The node that owns the serial port."""

from contextlib import ExitStack, closing
from pathlib import Path

from sim2real_calib.arm.bus import LeRobotBus
from sim2real_calib.arm.lerobot_calibration import ArmCalibration, find_calibration
from sim2real_calib.arm.serial_driver import SerialDriver
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.port import virtual_port
from sim2real_calib.control.bridge import Bridge, BridgeSettings, steady_clock
from sim2real_calib.control.run import RUN, Phase
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.topics import JointSample, Topic
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.nodes.base import RunNode
from sim2real_calib.safety.description import Workspace
from sim2real_calib.safety.monitor import Stop
from sim2real_calib.safety.preflight import remember

_MODEL_STATES = Topic("model_joint_states", topics.JOINT_STATE)
_OUTPUTS = (*(topic for topic in topics.RECORDED if topic != topics.PLAN), _MODEL_STATES)


class BridgeNode(RunNode):
    """Cycles a ``Bridge`` on a timer. It ends only when the arm is parked, holding or unmoved."""

    def __init__(self, resources: ExitStack) -> None:
        super().__init__("bridge", resources, _OUTPUTS)
        settings = self._settings()
        start = self.setting("start", False, "Let the arm move without a call to `start`.")
        folder = self.path("rviz_calibration", "Also publish readings in this model's frame.")
        self._frames = Calibration.load(folder).frames if folder else None
        self._port, calibration_path = self._find_arm()
        calibration = ArmCalibration.load(calibration_path)
        driver = SerialDriver(resources.enter_context(closing(LeRobotBus(self._port))), calibration)
        self._bridge = Bridge(driver, settings, steady_clock(), self.publish)
        self._run = self._bridge.run
        self._parking = self._paused = False
        self.activity.end()
        self.log.info(
            f"The six servos on {self._port} are well. The bus runs at {settings.rate_hz:g} Hz."
        )
        # A virtual arm ends with this node, and is never parked later.
        unremembered = [] if self.get_parameter("virtual_arm").value else remember(self._bridge.arm)
        for note in (*self._bridge.arm.notes, *unremembered):
            self.log.warning(note)
        if start:
            self._run.start()
        self.subscribe(topics.COMMANDS, self._on_command)
        self.offer("start", self._start)
        self.offer("park", self._park)
        self.offer("stop", self._stop)
        self.create_timer(1 / settings.rate_hz, self._cycle)
        self.create_timer(0.25, self._look_for_rivals)

    def interrupt(self, insisted: bool) -> None:
        self._run.interrupt(insisted)

    def _settings(self) -> BridgeSettings:
        usual = BridgeSettings()
        backwards = self.setting(
            "reversed_joints", "", "Joints that count against the model, separated by commas."
        )
        return BridgeSettings(
            rate_hz=self.setting("rate_hz", usual.rate_hz, "Bus cycles per second, 50 to 250."),
            command_timeout_s=self.setting(
                "command_timeout_s",
                usual.command_timeout_s,
                f"Pause after this long without a command, and park {RUN.max_pause_s:g} s later.",
            ),
            reversed_joints=backwards.replace(",", " ").split(),
            workspace=self._workspace(),
        )

    def _workspace(self) -> Workspace:
        pan_known = self.setting("pan_known", False, "Vouch for pan's sign and pan_zero_rad.")
        pan_zero_rad = self.setting("pan_zero_rad", 0.0, "What pan reads when pointing forwards.")
        box = self.setting("keep_in_m", "", "A box's back, front, right, left and top.")
        try:
            keep_in_m = tuple(map(float, box.replace(",", " ").split()))
        except ValueError:
            raise InputError(f"keep_in_m must be five numbers, not '{box}'") from None
        return Workspace(
            self.setting("table_height_m", 0.0, "The table above the base's underside."),
            self.setting("tool_length_m", 0.0, "How far a tool reaches beyond the fingertips."),
            self.setting("payload_kg", 0.0, "The mass at the tip."),
            keep_in_m,
            pan_zero_rad if pan_known else None,
        )

    def _find_arm(self) -> tuple[str, Path]:
        port = self.setting("port", "", "The arm's serial port, such as /dev/ttyACM0.")
        arm_id = self.setting("arm_id", "", "The id under which LeRobot calibrated the arm.")
        path = self.setting("lerobot_calibration", "", "LeRobot's file, in place of arm_id.")
        virtual = self.setting("virtual_arm", "", "A seed or a YAML file, in place of a port.")
        if virtual and port:
            raise InputError("give either a port or a virtual arm, not both")
        if virtual:
            self.activity.begin("Starting the virtual arm")
            arm = self.resources.enter_context(virtual_port(HiddenArm.load(virtual)))
            return arm.port, arm.calibration_path
        if not port or bool(arm_id) == bool(path):
            raise InputError(
                "give the arm's port and either its arm_id or its lerobot_calibration, "
                "or launch with virtual:=true"
            )
        self.activity.begin(f"Connecting to {port}")
        return port, Path(path).expanduser() if path else find_calibration(arm_id)

    def _on_command(self, data: bytes) -> None:
        if self._run.phase is Phase.READY:  # This command would set the arm moving.
            self._look_for_rivals()
        self._bridge.command(JointSample.decode(data))

    def _cycle(self) -> None:
        if (state := self._bridge.cycle()) and self._frames:
            model_rad = self._frames.arm_to_model(state.position_rad)
            self.publish(_MODEL_STATES, JointSample(state.stamp_ns, model_rad).encode())
        if self._run.paused and not self._paused:
            self.log.info(f"The arm waits for commands, for up to {RUN.max_pause_s:g} s.")
        self._paused = self._run.paused
        if self._run.phase is Phase.PARKING and not self._parking:
            self._parking = True
            self.activity.update("Parking")
            for cause in self._run.causes[:1]:
                self.log.info(f"{cause} Parking; Ctrl+C now holds the arm where it is.")
        if self._run.phase.final:
            self.activity.end()
            if self._run.causes:
                raise CalibError(self._run.ending_with_advice(self._port))
            self.log.info(self._run.ending)
            self.finished = True

    def _look_for_rivals(self) -> None:
        """Two runs on the same topics would mix their commands, or their recordings."""
        for topic in (topics.COMMANDS, topics.STATES):
            if self.count_publishers(name := self.resolve_topic_name(topic.name)) > 1:
                cause = f"Several nodes publish {name}. Give each arm its own namespace."
                self._run.stop(Stop(cause, park=True))

    def _start(self) -> str:
        if self._run.phase is not Phase.WAITING:
            raise CalibError(f"the run is already {self._run.phase}")
        self._run.start()
        return "The arm may move."

    def _park(self) -> str:
        self._run.park()
        return f"The run is {self._run.phase}."

    def _stop(self) -> str:
        self._run.stop(Stop("The emergency stop was called."))
        return f"The run is {self._run.phase}."
