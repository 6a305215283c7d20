"""Moved to drift/recalibrate.py."""

from sim2real_calib.drift.recalibrate import Watch as Watch
