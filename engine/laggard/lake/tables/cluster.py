"""Tables about the cluster, which outlive any one job."""

from laggard.lake.tables.declare import FLOAT, INT32, INT64, TEXT, table

TABLES = (
    table(
        "telemetry",
        "sample",
        ("time_ns", INT64, "Unix time of the sample"),
        ("host", TEXT, "the machine"),
        ("gpu", INT32, "GPU index on the host; null for a metric of the whole host"),
        ("metric", TEXT, "name in Laggard's vocabulary, which fixes the unit"),
        ("value", FLOAT, "the reading"),
        partition="day",
    ),
)
