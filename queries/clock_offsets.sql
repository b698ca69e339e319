-- Which hosts' clocks are furthest from the job's reference clock?
--
-- Laggard corrects for these, but other tools and the hosts' logs do not. Ranks with no known host
-- are listed one by one.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column host: the machine
-- column ranks: its ranks
-- column offset_ns: how far its clock is ahead at the start
-- column drift_ppm: how fast that grows, in parts per million
-- column uncertainty_ns: typical error of the alignment; null if the clock could not be aligned
SELECT host,
    list(rank ORDER BY rank) AS ranks,
    quantile_disc(clock_offset_ns, 0.5) AS offset_ns,
    median(clock_drift_ppm) AS drift_ppm,
    max(clock_uncertainty_ns) AS uncertainty_ns
FROM ranks
WHERE job = $job
GROUP BY host, CASE WHEN host IS NULL THEN rank END
ORDER BY abs(offset_ns) DESC, min(rank)
LIMIT $top
