"""Tables about the fleet."""

from laggard.lake.tables.declare import Table

TABLES: tuple[Table, ...] = ()
