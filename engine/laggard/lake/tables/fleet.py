"""Tables about the fleet."""

from laggard.lake.tables.declare import INT64, TEXT, table

TABLES = (
    table(
        "node_actions",
        "repair, quarantine or release that an operator recorded",
        ("time_ns", INT64, "Unix time at which it took effect"),
        ("host", TEXT, "the machine"),
        ("action", TEXT, "repair, quarantine or release"),
        ("note", TEXT, "what the operator wrote; else null"),
        partition="day",
    ),
)
