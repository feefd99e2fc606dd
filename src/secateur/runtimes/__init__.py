"""The runtimes that models are timed in, and the files that they load."""
