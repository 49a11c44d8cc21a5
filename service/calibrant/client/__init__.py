"""The Python client of the HTTP API."""

from calibrant.client.client import Client
from calibrant.client.deadline import WaitTimeoutError
from calibrant.client.handle import JobFailedError, JobHandle
from calibrant.client.transport import ApiError

__all__ = ["ApiError", "Client", "JobFailedError", "JobHandle", "WaitTimeoutError"]
