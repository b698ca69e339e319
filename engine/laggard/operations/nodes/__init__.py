"""Node health: which machines slow their jobs, and what to do with them."""
