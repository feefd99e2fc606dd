"""Reading datasets in their usual layouts, and batching them for models."""
