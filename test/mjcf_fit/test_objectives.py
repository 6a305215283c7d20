import numpy as np
import pytest

from scenarios import rigs
from sim2real_calib.errors import InputError
from sim2real_calib.identify import Objective, Unknown

MASS = {"mass": Unknown("body/pole/mass", 0.2, 5)}


def light(mass, seed=1):
    """A run of the example's own model, but for its mass."""
    return rigs.pendulum(seed, 3, mass=mass, damping=0.02, friction=0.01, delay=0)


def with_positions(log, positions):
    return {"time": log.time_s, "hinge_cmd": log.commands[:, 0], "hinge_pos": positions[:, 0]}


def mass(result):
    return result.parameters["mass"].value


def test_huber_ignores_outliers_that_bend_the_squared_loss(fit):
    positions = (log := light(1.3)).measured(5e-4, 0)
    positions[5::25] *= 3
    huber, squared = (
        abs(
            mass(
                fit(
                    "pendulum",
                    with_positions(log, positions),
                    parameters=MASS,
                    objective=Objective(loss),
                )
            )
            - 1.3
        )
        for loss in ("huber", "squared")
    )
    assert huber < 1e-3
    assert squared > 10 * huber


@pytest.mark.parametrize("loss", ["mmd", "wasserstein"])
def test_distributions_need_no_timing(fit, loss):
    log = light(1.3)
    shuffled = with_positions(log, np.random.default_rng(0).permutation(log.measured(5e-4, 0)))
    result = fit("pendulum", shuffled, parameters=MASS, objective=Objective(loss))
    assert mass(result) == pytest.approx(1.3, rel=0.01)


def test_a_weight_of_zero_leaves_a_log_out(fit):
    objective = Objective(weights={"log2.csv": 0})
    result = fit("pendulum", light(1.3), light(2, seed=2), parameters=MASS, objective=objective)
    assert mass(result) == pytest.approx(1.3, rel=1e-3)


def test_the_tool_tip_is_compared(fit):
    result = fit("pendulum", light(1.3), parameters=MASS, objective=Objective(tool_tip="tip"))
    assert mass(result) == pytest.approx(1.3, rel=1e-3)


def test_features_can_be_blind_to_a_sensors_offset(fit):
    def centred(_, signals):
        return {"swing": signals["Hinge_pos"] - signals["hinge_pos"].mean()}

    positions = (log := light(1.3)).measured(5e-4, 0)
    positions[1:] += 0.05
    result = fit(
        "pendulum",
        with_positions(log, positions),
        parameters=MASS,
        objective=Objective(features=centred),
    )
    assert mass(result) == pytest.approx(1.3, rel=2e-3)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Objective(weights={"hinge": 2}), "Valid: hinge_pos"),
        (Objective(weights={"hinge_pos": 0}), "nothing to fit"),
        (Objective(tool_tip="top"), "Valid: tip"),
    ],
)
def test_a_wrong_objective_is_refused(fit, objective, message):
    with pytest.raises(InputError, match=message):
        fit("pendulum", light(1.3), objective=objective)
    assert not fit.out.exists()
