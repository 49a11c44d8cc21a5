"""The one way in which a user's file becomes text."""

import json


def decode(content: bytes, errors: str = "strict") -> str:
    """In any Unicode encoding, since PowerShell and Excel write UTF-16. DOS tools end a file with ^Z."""
    return content.decode(json.detect_encoding(content), errors).lstrip("\ufeff").rstrip("\x1a\0")
