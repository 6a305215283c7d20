"""The calibration folder: MJCF, calibration.json and the report."""
