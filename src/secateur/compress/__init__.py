"""Searching all the methods for the best model."""
