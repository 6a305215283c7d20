"""Moved to model/base.py."""

from sim2real_calib.model.base import Mounting, loads_along

__all__ = ["Mounting", "loads_along"]
