"""Moved to conventions.py."""

from sim2real_calib.logs.conventions import choose_arm

__all__ = ["choose_arm"]
