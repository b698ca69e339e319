"""The command line: it parses arguments, calls the API and renders the result."""

from laggard.cli.app import main

__all__ = ["main"]
