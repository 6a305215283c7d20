/**:
  ros__parameters:
    out: calibration          # The calibration folder. The bag is its subfolder `bag`.
    writer: mcap              # mcap, or rosbag2_py for its storage plugins.
    storage_id: mcap          # The plugin that rosbag2_py uses.
