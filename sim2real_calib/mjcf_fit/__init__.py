"""Fits chosen fields of any MJCF model. The command line imports this, so it stays light."""

from typing import Literal

type Loss = Literal["huber", "squared", "mmd", "wasserstein"]
