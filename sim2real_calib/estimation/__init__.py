"""Parameters, their most probable values and their posterior, for any model. It knows no robot."""
