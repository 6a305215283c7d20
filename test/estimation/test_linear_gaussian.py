"""The optimiser and the posterior against a model that is linear in the search's coordinates."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.estimation.optimiser import (
    ENSEMBLE,
    Estimate,
    FiniteDifferenceJacobian,
    Problem,
    Target,
    gauss_newton,
)
from sim2real_calib.estimation.parameters import Parameter, Space
from sim2real_calib.estimation.posterior import Posterior

SPREADS = np.array([0.5, 1.0, 0.8])
SPACE = Space(Parameter(name, "1", 0.5, 0, 1, x) for name, x in zip("abc", SPREADS, strict=True))
TIME = np.linspace(0, 1, 400)
DESIGN = np.column_stack([np.ones(400), TIME, 0.05 * np.sin(40 * TIME)])
TRUTH = np.array([0.6, -0.4, 0.5])


def points(values):
    """Invert the space by hand. Its centres are zero."""
    shares = np.hstack([np.atleast_2d(values[name]) for name in "abc"])
    return np.log(shares / (1 - shares)) / SPREADS


@pytest.fixture(params=[ENSEMBLE, FiniteDifferenceJacobian(SPACE, {}, 1e-3)], ids=type)
def pose(request):
    """Poses readings = DESIGN · point, with a squared loss in which each reading is one sample."""

    def predictor(values):
        return lambda _: (DESIGN @ points(values).T)[:, None]

    def problem(*runs, resolution=1e-6):
        targets = [Target(readings[:, None], period_s=1) for readings in runs]
        return Problem(predictor, targets, pool, resolution, np.inf, 1, request.param)

    with ThreadPoolExecutor(1) as pool:
        yield problem


def noisy(sigma, seed=0):
    return DESIGN @ TRUTH + np.random.default_rng(seed).normal(0, sigma, len(TIME))


def closed_form(readings, sigma):
    precision = np.eye(3) + DESIGN.T @ DESIGN / sigma**2
    return np.linalg.solve(precision, DESIGN.T @ readings / sigma**2), precision


def fitted(problem):
    return Posterior.about(gauss_newton(problem, Estimate.guess(SPACE), 20), problem, block_s=1)


@pytest.fixture
def exact(pose):
    """With no residual, the only noise is that of rounding, whose variance is resolution² / 12."""
    problem = pose(0 * TIME, resolution=0.3 * 12**0.5)
    return Posterior.about(Estimate.guess(SPACE), problem, block_s=1)


def test_the_cost_and_the_normal_equations_are_those_of_least_squares(pose):
    problem, point = pose(readings := noisy(0.3)), np.array([0.2, 0.1, -0.3])
    estimate, (mean, expected) = Estimate.guess(SPACE, point), closed_form(readings, 0.3)
    precision, gradient = problem.normal_equations(estimate, noise=0.3)
    assert precision == pytest.approx(expected, rel=1e-4)
    assert gradient == pytest.approx(expected @ (point - mean), rel=1e-4)
    squares = np.sum((DESIGN @ point - readings) ** 2) / 0.3**2
    assert problem.cost(estimate, 0.3, with_prior=True) == pytest.approx(squares + point @ point)


def test_the_robust_loss_is_soft_l1(pose):
    problem = replace(pose(readings := noisy(3)), robustness=2.5, correlation_s=4)
    losses = 2 * 2.5**2 * (np.sqrt(1 + (readings / 0.3 / 2.5) ** 2) - 1)
    assert problem.cost(Estimate.guess(SPACE), 0.3) == pytest.approx(losses.sum() / 4)


@pytest.mark.parametrize("sigma", [0.01, 0.3])
def test_the_search_ends_within_a_standard_deviation_of_the_mean(pose, sigma):
    problem = pose(readings := noisy(sigma))
    estimate = gauss_newton(problem, Estimate.guess(SPACE), 20)
    mean, precision = closed_form(readings, noise := problem.noise(estimate.values))
    assert noise == pytest.approx(sigma, rel=0.1)
    assert (estimate.point - mean) @ precision @ (estimate.point - mean) < 0.6
    assert np.diag(estimate.precision) == pytest.approx(np.diag(precision), rel=0.15)


def test_an_anchor_serves_only_the_problem_that_it_was_measured_on(pose):
    jacobian = FiniteDifferenceJacobian(SPACE, {}, 1e-3)
    problem, other = (replace(pose(noisy(0.3, seed)), jacobian=jacobian) for seed in (0, 1))
    estimate = gauss_newton(problem, Estimate.guess(SPACE, TRUTH + 0.1), 1)
    assert problem.anchor(estimate) == pytest.approx(TRUTH + 0.1)
    starts = estimate, Estimate.guess(SPACE, estimate.point)
    carried, fresh = (gauss_newton(other, start, 1) for start in starts)
    assert (carried.precision == fresh.precision).all()


def test_the_information_and_the_covariance_match_the_closed_form(exact):
    _, precision = closed_form(0 * TIME, 0.3)
    assert exact.information == pytest.approx(precision - np.eye(3), rel=1e-4)
    assert exact.covariance == pytest.approx(np.linalg.inv(precision), rel=1e-3)


def test_an_interval_spans_1_96_sigmas_of_the_coordinate(exact):
    intervals, reach = exact.intervals(), 1.96 * np.sqrt(np.diag(exact.covariance))
    assert points({name: each.low for name, each in intervals.items()})[0] == pytest.approx(-reach)
    assert points({name: each.high for name, each in intervals.items()})[0] == pytest.approx(reach)


def test_an_observation_is_one_more_row_of_the_least_squares(exact):
    observed = exact.observe("b", np.array([0.6]), np.array([0.01]))
    weight = (0.6 * 0.4 / 0.01) ** 2  # The logit's slope at 0.6 is 1 / (0.6 · 0.4).
    added = np.diag([0, weight, 0])
    covariance = np.linalg.inv(np.linalg.inv(exact.covariance) + added)
    assert observed.covariance == pytest.approx(covariance)
    assert observed.information == pytest.approx(exact.information + added)
    assert observed.mean == pytest.approx(covariance[1] * weight * np.log(0.6 / 0.4))


def test_samples_have_the_given_centre_and_the_covariance(exact):
    samples = points(exact.sample(SPACE.values(TRUTH), 40_000, np.random.default_rng(0)))
    whitened = (samples - TRUTH) @ np.linalg.cholesky(np.linalg.inv(exact.covariance))
    assert samples.mean(axis=0) == pytest.approx(TRUTH)
    assert np.cov(whitened.T) == pytest.approx(np.eye(3), abs=0.03)


def test_the_information_follows_the_noise_that_the_residuals_show(pose):
    posterior = fitted(pose(*(noisy(0.1, seed) for seed in range(8))))
    expected = 8 * DESIGN.T @ DESIGN / 0.1**2
    assert np.diag(posterior.information) == pytest.approx(np.diag(expected), rel=0.25)


def test_repetition_adds_information_but_does_not_remove_a_discrepancy(pose):
    runs = [noisy(0.01, seed) + 0.1 * np.cos(9 * TIME) for seed in range(32)]
    few, many = fitted(pose(*runs[:2])), fitted(pose(*runs))
    assert np.trace(many.information) == pytest.approx(16 * np.trace(few.information), rel=0.1)
    assert many.covariance[0, 0] > few.covariance[0, 0] / 2
