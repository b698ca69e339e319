-- How has the step time moved over the run?
--
-- The recorded steps are cut into periods with equal numbers of steps. A step's length is the
-- longest time that any rank took for it.
--
-- param job VARCHAR: the job
-- param periods INTEGER = 20: how many periods
-- column first_step: first step of the period
-- column last_step: its last step
-- column median_ns: the median step time
-- column p95_ns: the 95th percentile
-- column max_ns: the longest step time
-- column wait_fraction: share of all ranks' measured time spent waiting for peers
WITH by_step AS (
    SELECT step, max(step_ns) AS longest_ns, sum(wait_ns) AS waited,
        sum(step_ns) FILTER (wait_ns IS NOT NULL) AS spent,
        ntile($periods) OVER (ORDER BY step) AS period
    FROM steps
    WHERE job = $job
    GROUP BY step
)
SELECT min(step) AS first_step,
    max(step) AS last_step,
    median(longest_ns)::BIGINT AS median_ns,
    quantile_cont(longest_ns, 0.95)::BIGINT AS p95_ns,
    max(longest_ns) AS max_ns,
    sum(waited) / nullif(sum(spent), 0) AS wait_fraction
FROM by_step
GROUP BY period
ORDER BY first_step
