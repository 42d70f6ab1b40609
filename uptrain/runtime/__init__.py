"""Processes, devices, output folders and progress."""
