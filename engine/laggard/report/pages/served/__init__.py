"""The pages that `laggard serve` gives. Each is quick to make, and loads its slower parts after."""
