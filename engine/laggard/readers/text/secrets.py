"""Keeps the credentials in a file's URLs out of the lake and out of messages."""

import re


def without_secrets(text: str) -> str:
    """Text with the credentials and the query cut from every URL in it."""
    if "://" not in text:
        return text
    text = re.sub(r"://[^/\s]*@", "://", text)
    return re.sub(r"(://[^\s?\"',]{0,2000})\?[^\s\"',]*", r"\1", text)
