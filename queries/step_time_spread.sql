-- How long is a step, and how much does that vary?
--
-- A step's length is the longest time that any rank took for it.
--
-- param job VARCHAR: the job
-- column steps: steps recorded
-- column mean_ns: the mean step time
-- column stddev_ns: the sample standard deviation
-- column variation_fraction: the standard deviation divided by the mean
-- column median_ns: the median step time
-- column p99_ns: the 99th percentile
-- column max_ns: the longest step time
WITH by_step AS (SELECT max(step_ns) AS length FROM steps WHERE job = $job GROUP BY step)
SELECT count(*) AS steps,
    avg(length)::BIGINT AS mean_ns,
    stddev_samp(length)::BIGINT AS stddev_ns,
    stddev_samp(length) / nullif(avg(length), 0) AS variation_fraction,
    median(length)::BIGINT AS median_ns,
    quantile_cont(length, 0.99)::BIGINT AS p99_ns,
    max(length) AS max_ns
FROM by_step
