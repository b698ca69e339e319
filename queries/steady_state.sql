-- How long did the job take to reach its usual step time?
--
-- The job counts as steady from the first of `run` consecutive steps that are all at most
-- `tolerance` above the median step time. Time counts from the first recorded step; `laggard
-- goodput` gives the start-up before that.
--
-- param job VARCHAR: the job
-- param tolerance DOUBLE = 0.1: how far above the median a steady step may be; 0.1 is 10%
-- param run INTEGER = 3: steady steps needed in a row
-- column steady_step: the first steady step; there is no row if the job never settles
-- column warm_up_steps: steps before it
-- column warm_up_ns: their total length
-- column median_ns: the median step time
WITH by_step AS (
    SELECT step, max(step_ns) AS length FROM steps WHERE job = $job GROUP BY step
), judged AS (
    SELECT step,
        row_number() OVER (ORDER BY step) - 1 AS warm_up_steps,
        (sum(length) OVER (ORDER BY step) - length)::BIGINT AS warm_up_ns,
        median(length) OVER ()::BIGINT AS median_ns,
        max(length) OVER ahead AS longest,
        count(*) OVER ahead AS seen
    FROM by_step
    WINDOW ahead AS (ORDER BY step ROWS BETWEEN CURRENT ROW AND greatest($run - 1, 0) FOLLOWING)
)
SELECT step AS steady_step, warm_up_steps, warm_up_ns, median_ns
FROM judged
WHERE longest <= median_ns * (1 + $tolerance) AND seen >= $run
ORDER BY step
LIMIT 1
