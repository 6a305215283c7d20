"""Drives an arm: the run's state machine, and the bridge that joins it to the servos."""
