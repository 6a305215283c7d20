/**:
  ros__parameters:
    out: calibration          # The calibration folder. The bag is its subfolder `bag`.
    model: ""                 # Your own MJCF to calibrate, in place of the package's.
    refine: ""                # An earlier calibration, whose motion is added.
    stay: false               # Keep running, to serve the topics and service.
