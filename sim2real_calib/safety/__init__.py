"""The envelope, the check of a plan, and the guard."""
