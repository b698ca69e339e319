-- Which machines hold ranks that work longer than their peers?
--
-- This is `late_ranks`, grouped by host. If `worst_excess_fraction` is far above `excess_fraction`,
-- one GPU is slow and not the whole machine. Ranks with no known host are left out.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column host: the machine
-- column ranks: its ranks
-- column excess_fraction: how far their mean work is above their stage's median, as a share of it
-- column worst_rank: the rank that is furthest above the median
-- column worst_excess_fraction: the same fraction for that rank alone
WITH compared AS (
    SELECT rank, host, work_ns, median(work_ns) OVER (PARTITION BY step, stage) AS median_ns
    FROM steps LEFT JOIN ranks USING (job, rank)
    WHERE job = $job AND work_ns IS NOT NULL
), by_rank AS (
    SELECT rank, host, sum(work_ns - median_ns) / nullif(sum(median_ns), 0) AS excess
    FROM compared
    WHERE host IS NOT NULL
    GROUP BY rank, host
)
SELECT host,
    list(rank ORDER BY rank) AS ranks,
    avg(excess) AS excess_fraction,
    first(rank ORDER BY excess DESC, rank) AS worst_rank,
    max(excess) AS worst_excess_fraction
FROM by_rank
GROUP BY host
ORDER BY excess_fraction DESC, host
LIMIT $top
