"""Fit shared heads to what the old heads compute. docs/conversion.md explains the method."""
