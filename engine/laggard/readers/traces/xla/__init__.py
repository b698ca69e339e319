"""Profiles of JAX and XProf: `*.xplane.pb`, and the Chrome trace that is written beside it."""
