"""The one training loop, its losses and schedules, and evaluation."""
