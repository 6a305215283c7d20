"""Designs of motion, the check that fits one to an arm, and the player that streams it."""
