/**:
  ros__parameters:
    port: ""                  # The arm's serial port, such as /dev/ttyACM0.
    arm_id: ""                # The id under which LeRobot calibrated the arm.
    lerobot_calibration: ""   # LeRobot's file, in place of arm_id.
    virtual_arm: ""           # A seed or a YAML file, in place of a port.
    start: false              # Let the arm move without a call to `start`.
    rate_hz: 100.0            # Bus cycles per second, 50 to 250.
    command_timeout_s: 0.18   # Pause after this long without a command, and park 5 s later.
    table_height_m: 0.0       # The table above the base's underside.
    tool_length_m: 0.0        # How far a tool reaches beyond the fingertips.
    payload_kg: 0.0           # The mass at the tip.
    keep_in_m: ""             # A box's back, front, right, left and top.
    pan_zero_rad: 0.0         # What pan reads when pointing forwards.
    pan_known: false          # Vouch for pan's sign and pan_zero_rad.
    reversed_joints: ""       # Joints that count against the model, separated by commas.
    rviz_calibration: ""      # Also publish readings in this model's frame.
