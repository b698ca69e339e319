"""Follows every job folder under a root, and serves pages, JSON and metrics about them."""
