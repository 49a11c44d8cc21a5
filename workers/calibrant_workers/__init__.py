"""The workers: everything that reads models and data."""
