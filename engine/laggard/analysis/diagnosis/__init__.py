"""The path from evidence to verdict."""
