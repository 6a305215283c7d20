"""Parameters, the servo law, and replay in MuJoCo."""
