"""Moved to reader.py."""

from sim2real_calib.logs.rosbag.reader import read_topics as read_topics
