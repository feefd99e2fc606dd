"""What users ask for and what they get back. Plain pydantic: no torch."""
