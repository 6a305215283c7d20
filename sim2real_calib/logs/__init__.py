"""Logs: ``Recording``, a reader for each format (start at read.py), screening and windows."""
