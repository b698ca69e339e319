"""Each model takes parameters and returns a `Result`."""
