"""Fit shared heads to what the old heads compute. docs/fit.md explains the method."""
