"""The sim2real-calib command, one module for each subcommand."""
