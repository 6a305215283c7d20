import numpy as np
import pytest

from scenarios import formats
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Motion, arm_motion


@pytest.fixture(scope="session")
def motion():
    """Ten seconds at 50 Hz, on whole ticks, of joints that lag their commands by 0.1 s."""
    time_s = np.arange(501) / 50

    def waves(lag_s):
        return 0.6 * np.sin(np.outer(time_s - lag_s, [1.1, 1.7, 2.3, 2.9, 3.7, 0.7]) + np.arange(6))

    return formats.on_ticks(Motion(time_s, waves(0), time_s, waves(0.1)), 2)


@pytest.fixture
def check_reads_as():
    def check(path, expected, *options):
        recording = read_log(path, *options)
        found = arm_motion(recording)
        np.testing.assert_allclose(found.time_s, expected.time_s, atol=1e-6)
        np.testing.assert_allclose(found.readings, expected.readings, atol=1e-6)
        np.testing.assert_allclose(found.commands_at(found.time_s), expected.commands, atol=1e-6)
        return " ".join(recording.notes)

    return check
