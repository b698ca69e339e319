"""Tables about hung jobs."""

from laggard.lake.tables.declare import Table

TABLES: tuple[Table, ...] = ()
