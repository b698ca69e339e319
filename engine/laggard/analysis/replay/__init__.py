"""Models of a job that say how long its steps would take with some time taken out."""
