"""The embedded stack: Redis, a folder store and workers, started and stopped by one command."""

from calibrant.embedded.places import attach

__all__ = ["attach"]
