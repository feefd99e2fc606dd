"""Repairing an edited model so that it computes what the dense one does."""
