"""The parts of the report's code: how each modality is prepared, and how boxes are read."""
