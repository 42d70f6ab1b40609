"""Showing results: as text, as a page, and in W&B."""
