"""Fit shared heads to what the old heads compute. docs/method.md explains the method."""
