"""Writes and reads ROS 2 bags, without ROS."""
