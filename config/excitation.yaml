/**:
  ros__parameters:
    plan: full                # full, or short to try out a set-up.
    refine: ""                # A calibration to design the plan for instead.
    await_calibration: false  # Begin only once the calibration node has checked its input.
