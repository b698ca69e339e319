"""The functions behind each command; `laggard` re-exports them."""
