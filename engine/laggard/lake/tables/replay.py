"""Tables that replay reads."""

from laggard.lake.tables.declare import Table

TABLES: tuple[Table, ...] = ()
