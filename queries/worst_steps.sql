-- Which steps took longest, and who worked longest in them?
--
-- A step's length is the longest time that any rank took for it.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column step: step number
-- column step_ns: its length
-- column times_median: that length divided by the job's median step
-- column busiest_rank: the rank with the most work; null if all had the same
-- column max_work_ns: that rank's work
-- column median_work_ns: the median work of all ranks
WITH by_step AS (
    SELECT step,
        max(step_ns) AS step_ns,
        arg_max(rank, (work_ns, -rank)) FILTER (work_ns IS NOT NULL) AS busiest_rank,
        min(work_ns) AS min_work_ns,
        max(work_ns) AS max_work_ns,
        median(work_ns)::BIGINT AS median_work_ns
    FROM steps
    WHERE job = $job
    GROUP BY step
)
SELECT step, step_ns,
    step_ns / nullif(median(step_ns) OVER (), 0) AS times_median,
    CASE WHEN max_work_ns > min_work_ns THEN busiest_rank END AS busiest_rank,
    max_work_ns, median_work_ns
FROM by_step
ORDER BY step_ns DESC, step
LIMIT $top
