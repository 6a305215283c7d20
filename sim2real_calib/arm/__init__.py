"""The SO-101's description, its servo bus, and the virtual arm."""
