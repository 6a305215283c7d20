"""Signals, plans, and the run that carries a plan out."""
