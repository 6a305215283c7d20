"""The servos' side of the serial protocol: request bytes in, reply bytes out."""

from itertools import takewhile

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.arm import VirtualArm

_HEADER = b"\xff\xff"
_BROADCAST = 0xFE
_PING, _READ, _WRITE, _SYNC_READ, _SYNC_WRITE = 0x01, 0x02, 0x03, 0x82, 0x83
_MAX_READ = 253  # The most that a reply's length byte can count.


def packet(servo_id: int, code: int, parameters: bytes = b"") -> bytes:
    """Frame a request, whose code is its instruction, or a reply, whose code is the status."""
    body = bytes([servo_id, len(parameters) + 2, code]) + parameters
    return _HEADER + body + bytes([~sum(body) & 0xFF])


class Wire:
    """Answers a stream of requests. Like the servos, it meets anything malformed with silence."""

    def __init__(self, arm: VirtualArm) -> None:
        self.arm = arm
        self._pending = bytearray()

    def exchange(self, received: bytes) -> bytes:
        """Take bytes, cut anywhere, and return the replies to the requests that they complete."""
        self._pending += received
        replies = b""
        while (start := self._pending.find(_HEADER)) >= 0:
            del self._pending[:start]
            if self._pending[2:3] == b"\xff":
                del self._pending[0]
                continue
            if len(self._pending) < 4 or len(self._pending) < (size := 4 + self._pending[3]):
                break
            request = bytes(self._pending[:size])
            del self._pending[:size]
            if size >= 6 and request == packet(request[2], request[4], request[5:-1]):
                replies += self._answer(request[2], request[4], request[5:-1])
        return replies

    def idle(self) -> None:
        """Drop an unfinished request, as a servo does when the line falls quiet."""
        self._pending.clear()

    def _answer(self, servo_id: int, instruction: int, parameters: bytes) -> bytes:
        servos = {
            self.arm.get(servo, "ID"): servo
            for servo in range(len(JOINTS))
            if servo not in self.arm.silent
        }
        if servo_id == _BROADCAST:
            return self._answer_broadcast(servos, instruction, parameters)
        if (servo := servos.get(servo_id)) is None:
            return b""
        if instruction == _PING:
            return self._reply(servo_id, servo)
        if instruction == _READ and len(parameters) == 2:
            return self._reply(servo_id, servo, *parameters)
        if instruction == _WRITE and len(parameters) > 1:
            self.arm.write(servo, parameters[0], parameters[1:])
            if self.arm.get(servo, "Response_Status_Level"):
                return self._reply(servo_id, servo)
        return b""

    def _answer_broadcast(
        self, servos: dict[int, int], instruction: int, parameters: bytes
    ) -> bytes:
        if len(parameters) < 2:
            return b""
        address, size, rest = parameters[0], parameters[1], parameters[2:]
        if instruction == _SYNC_READ:
            ends = "silence_ends_sync_read" in self.arm.hidden.quirks
            answering = (takewhile if ends else filter)(servos.__contains__, rest)
            replies = b"".join(self._reply(i, servos[i], address, size) for i in answering)
            if replies and self.arm.take_garbled():
                return replies[:-1] + bytes([replies[-1] ^ 0xFF])
            return replies
        if instruction == _SYNC_WRITE:
            for start in range(0, len(rest) - size, size + 1):
                if rest[start] in servos:
                    self.arm.write(servos[rest[start]], address, rest[start + 1 :][:size])
        elif instruction == _WRITE:
            for servo in servos.values():
                self.arm.write(servo, address, parameters[1:])
        return b""

    def _reply(self, servo_id: int, servo: int, address: int = 0, size: int = 0) -> bytes:
        if size > _MAX_READ:
            return b""
        status = self.arm.get(servo, "Status")
        return packet(servo_id, status, self.arm.read(servo, address, size))
