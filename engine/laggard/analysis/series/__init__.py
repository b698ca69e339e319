"""Statistics over the steps of a job: tails, skew, bubbles and change points."""
