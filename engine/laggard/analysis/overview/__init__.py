"""A whole job, reduced to what a page can draw."""
