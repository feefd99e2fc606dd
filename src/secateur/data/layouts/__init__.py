"""The arrangements of files that are recognised, one family to a module."""
