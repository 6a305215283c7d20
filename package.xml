<?xml version="1.0"?>
<package format="3">
  <name>sim2real_calib</name>
  <version>0.1.0</version>
  <description>Calibrate a MuJoCo model of your SO-101 arm from its own motion.</description>
  <maintainer email="maintainers@example.com">The sim2real_calib maintainers</maintainer>
  <license>Apache-2.0</license>

  <exec_depend>ament_index_python</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>ros2service</exec_depend>
  <exec_depend>rosbag2_py</exec_depend>
  <exec_depend>rosbag2_storage_mcap</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>

  <!-- Install these with pip, from setup.py: Ubuntu's versions are too old. Only setup.py names
       cmaes, filelock, lerobot, lz4, mcap, msgspec, pyarrow, rustypot, threadpoolctl and
       zstandard. -->
  <exec_depend>python3-coverage</exec_depend>
  <exec_depend>python3-huggingface-hub-pip</exec_depend>
  <exec_depend>python3-jinja2</exec_depend>
  <exec_depend>python3-mujoco-pip</exec_depend>
  <exec_depend>python3-numba</exec_depend>
  <exec_depend>python3-numpy</exec_depend>
  <exec_depend>python3-rich</exec_depend>
  <exec_depend>python3-rosbags-pip</exec_depend>
  <exec_depend>python3-scipy</exec_depend>
  <exec_depend>python3-serial</exec_depend>
  <exec_depend>python3-yaml</exec_depend>

  <test_depend>launch_xml</test_depend>
  <test_depend>python3-gymnasium-pip</test_depend>
  <test_depend>python3-hypothesis</test_depend>
  <test_depend>python3-pytest</test_depend>
  <test_depend>ros2run</test_depend>
  <test_depend>rosbag2_storage_sqlite3</test_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
