"""Whether an arm has changed since its calibration, and whether a new one is better."""
