"""The hash by which a calibration names the logs that it was given."""

import hashlib

from sim2real_calib.logs.recording import Recording


def digest(recording: Recording) -> str:
    """Hash the stamps and values as read, which a change of format or a move leaves alone."""
    hashed = hashlib.sha256()
    for _, channel in sorted(recording.channels.items()):
        hashed.update(channel.time_s.tobytes() + channel.values.tobytes())
    return hashed.hexdigest()
