"""Every table of the lake, by name."""

from laggard.lake.tables import cluster, fleet, health, job, recorder, replay, reports
from laggard.lake.tables.declare import Table

TABLES: dict[str, Table] = {
    table.name: table
    for module in (job, recorder, replay, health, reports, cluster, fleet)
    for table in module.TABLES
}
