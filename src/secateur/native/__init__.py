"""The way back: a result in its source's own class, or as a folder for its source's library."""
