"""The REST API and the command line. Neither imports torch."""
