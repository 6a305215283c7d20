/**:
  ros__parameters:
    task: fit                 # fit or check a recording, or monitor an arm.
    out: calibration          # The calibration folder. The bag is its subfolder `bag`.
    model: ""                 # Your own MJCF to calibrate, in place of the package's.
    refine: ""                # An earlier calibration, whose motion is added.
    history: ""               # The arm's history, whose `current` is published.
    stay: false               # Keep running, to serve the topics and service.
    state_topic: joint_states     # The readings to monitor.
    command_topic: sent_commands  # The goals that they follow.
    check_every_s: 30.0           # The motion in each of its checks.
    refit: true                   # Refit from that motion if a change lasts.
