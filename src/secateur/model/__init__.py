"""A model as a graph and its tensors: capturing, storing and exporting it."""
