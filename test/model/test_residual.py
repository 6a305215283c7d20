"""The learned residual, on a rig with one command and two channels in unlike units."""

from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import Motion
from sim2real_calib.model.calibration import RESIDUAL_NAME
from sim2real_calib.model.residual import Corrector, Predicted, Residual, learn

NOISE = np.array([0.002, 0.2])
STEP_S = 0.02


def stretch(seed, planted=0.0, size=1.0, step_s=STEP_S):
    rng = np.random.default_rng(seed)
    time_s = np.arange(0, 10, step_s)
    rates, phases = rng.uniform(1, 6, 3), rng.uniform(0, 7, 3)

    def wave(lag_s):
        return size * np.sin(np.outer(time_s - lag_s, rates) + phases).mean(axis=1)

    angle, speed = wave(0.05), (wave(0.049) - wave(0.051)) / 0.002
    predicted = np.column_stack([angle, 100 * wave(0.2)])
    readings = predicted + NOISE * rng.standard_normal(predicted.shape)
    readings[:, 0] += planted * (np.sin(3 * angle) + np.tanh(speed))
    readings[time_s < 1] = np.nan
    return Predicted(Motion(time_s, wave(0)[:, None], time_s, readings), predicted, readings)


def correction(residual, each):
    return residual.corrected(each.motion, each.predicted) - each.predicted


@pytest.fixture(scope="module")
def learned():
    stretches = [stretch(seed, planted=0.02) for seed in range(12)]
    return learn(stretches[:10], stretches[10:])


def test_a_planted_error_is_recovered_on_its_own_channel(learned):
    assert learned.kept.tolist() == [True, False]
    assert learned.rms_after[0] < 0.2 * learned.rms_before[0]
    fresh = stretch(20, planted=0.02)
    found, planted = correction(learned.residual, fresh), fresh.readings - stretch(20).readings
    assert np.sqrt(np.nanmean((found - planted)[:, 0] ** 2)) < NOISE[0]
    assert not found[:, 1].any()


@pytest.mark.parametrize("first", [0, 10, 20])
def test_white_noise_is_dropped(first):
    stretches = [stretch(first + seed) for seed in range(4)]
    assert learn(stretches[:3], stretches[3:]).residual is None


def test_an_error_that_the_held_out_motion_lacks_is_dropped():
    assert learn([stretch(seed, planted=0.02) for seed in range(3)], [stretch(3)]).residual is None


def test_a_gain_in_one_moment_alone_may_be_luck():
    held_out = stretch(3, planted=0.02)
    readings = np.full_like(held_out.readings, np.nan)
    readings[100:110] = held_out.readings[100:110]
    fitted = [stretch(seed, planted=0.02) for seed in range(3)]
    # Far outside the data, the rest is neither helped nor harmed.
    far = stretch(4, size=50)
    lucky = learn(fitted, [replace(held_out, readings=readings), far])
    assert lucky.rms_after[0] < 0.9 * lucky.rms_before[0]
    assert lucky.residual is None


def test_a_channel_without_readings_is_left_alone():
    stretches = [stretch(seed, planted=0.02) for seed in range(4)]
    for each in stretches:
        each.readings[:, 1] = np.nan
    partial = learn(stretches[:3], stretches[3:])
    assert partial.kept.tolist() == [True, False]
    assert np.isnan(partial.rms_before[1])


def test_it_fades_to_nothing_outside_the_data(learned):
    inside, sizes = stretch(20), []
    for shift in np.linspace(0, 4, 9):
        motion = inside.motion.mapped(JointFrames(1, shift).arm_to_model)
        moved = Predicted(
            motion, inside.predicted + np.array([shift, 100 * shift]), inside.readings
        )
        sizes.append(np.abs(correction(learned.residual, moved)).max())
    assert sizes[0] > 0.02
    assert max(sizes) < 0.05
    assert sizes[-2:] == [0, 0]


def test_it_uses_neither_readings_nor_the_future(learned):
    whole = stretch(20)
    start = replace(whole.motion.between(0, 4.99), readings=np.full((250, 2), np.nan))
    for count in (1, 250):
        motion = start.between(0, (count - 0.5) * STEP_S)
        found = correction(learned.residual, Predicted(motion, whole.predicted[:count], None))
        assert found == pytest.approx(correction(learned.residual, whole)[:count], abs=1e-9)


def test_small_steps_give_what_a_log_gives(learned):
    coarse, fine = stretch(20), stretch(20, step_s=STEP_S / 10)
    commands = coarse.motion.commands_at(fine.motion.time_s)
    corrector, found = Corrector(learned.residual, STEP_S / 10, commands[0], fine.predicted[0]), []
    for step in range(2000):
        if step % 10 == 0:
            found.append(corrector.corrected() - fine.predicted[step])
        corrector.advance(commands[step], fine.predicted[step + 1])
    assert np.array(found) == pytest.approx(correction(learned.residual, coarse)[:200], abs=5e-4)


def test_its_file_round_trips_and_damage_is_named(learned, tmp_path):
    assert Residual.load(tmp_path) is None
    learned.residual.save(tmp_path)
    found = correction(Residual.load(tmp_path), stretch(20))
    assert np.array_equal(found, correction(learned.residual, stretch(20)))
    whole = (tmp_path / RESIDUAL_NAME).read_bytes()
    for damaged in (b"", b"text", whole[:-100]):
        (tmp_path / RESIDUAL_NAME).write_bytes(damaged)
        with pytest.raises(InputError, match=RESIDUAL_NAME):
            Residual.load(tmp_path)
