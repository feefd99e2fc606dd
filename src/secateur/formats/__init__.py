"""Reading and writing model files. Nothing in a file is imported or run as code."""
