"""Criteria that say how much each channel matters."""
