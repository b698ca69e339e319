-- Which ranks work longer than their peers?
--
-- In each step, a rank's work is compared with the median of its pipeline stage. Even in a healthy
-- job some rank tops the list, so check `excess_fraction` before blaming it. `laggard diagnose`
-- gives a verdict.
--
-- param job VARCHAR: the job
-- param first_step BIGINT = NULL: leave out earlier steps
-- param last_step BIGINT = NULL: leave out later steps
-- param top INTEGER = 20: how many rows to show
-- column rank: global rank
-- column host: its machine
-- column stage: its pipeline stage
-- column steps: steps in which its work was measured
-- column slowest_steps: steps in which it was the slowest of its stage, and above the median
-- column mean_excess_ns: its work minus the median, averaged over all its measured steps
-- column excess_fraction: the same, as a share of the median work
WITH compared AS (
    SELECT rank, host, stage, work_ns,
        median(work_ns) OVER peers AS median_ns,
        max(work_ns) OVER peers AS max_ns
    FROM steps LEFT JOIN ranks USING (job, rank)
    WHERE job = $job AND work_ns IS NOT NULL
        AND step BETWEEN coalesce($first_step, step) AND coalesce($last_step, step)
    WINDOW peers AS (PARTITION BY step, stage)
)
SELECT rank, host, stage,
    count(*) AS steps,
    count(*) FILTER (work_ns = max_ns AND work_ns > median_ns) AS slowest_steps,
    avg(work_ns - median_ns)::BIGINT AS mean_excess_ns,
    sum(work_ns - median_ns) / nullif(sum(median_ns), 0) AS excess_fraction
FROM compared
GROUP BY rank, host, stage
ORDER BY mean_excess_ns DESC, rank
LIMIT $top
