"""Finds extra time by its shape. What caused it is for `causes` to say.

`lasting`, `periods` and `spikes` are pure functions of arrays, which `watch`, `nodes` and the
analysis of Inspector logs share with `diagnose`. `survey` applies them to a job's evidence.
"""
