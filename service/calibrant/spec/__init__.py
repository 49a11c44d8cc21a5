"""The job spec: one model for the YAML file, the HTTP body and the Python argument."""

from calibrant.spec.job import JobSpec, Target

__all__ = ["JobSpec", "Target"]
