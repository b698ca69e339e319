-- How long is a step, and how much does that vary?
--
-- A step lasts as long as its longest rank.
--
-- param job VARCHAR: the job
-- column steps: steps recorded
-- column mean_ns: the mean step
-- column stddev_ns: the sample standard deviation
-- column variation_fraction: that over the mean
-- column median_ns: the median step
-- column p99_ns: the 99th percentile
-- column max_ns: the longest step
WITH by_step AS (SELECT max(step_ns) AS length FROM steps WHERE job = $job GROUP BY step)
SELECT count(*) AS steps,
    avg(length)::BIGINT AS mean_ns,
    stddev_samp(length)::BIGINT AS stddev_ns,
    stddev_samp(length) / nullif(avg(length), 0) AS variation_fraction,
    median(length)::BIGINT AS median_ns,
    quantile_cont(length, 0.99)::BIGINT AS p99_ns,
    max(length) AS max_ns
FROM by_step
