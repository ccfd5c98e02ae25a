"""Checkpoints, model folders and other toolkits' formats."""
