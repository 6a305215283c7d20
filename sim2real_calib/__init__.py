"""Calibrate a MuJoCo model of an SO-101 arm from the arm's own motion."""
