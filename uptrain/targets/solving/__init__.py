"""The algebra that the targets share. It works on statistics alone, and never runs a model."""
