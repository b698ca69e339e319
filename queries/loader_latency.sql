-- How long does each rank wait for its data loader?
--
-- The ranks that wait longest come first.
--
-- param job VARCHAR: the job
-- column rank: global rank
-- column host: its machine
-- column mean_ns: mean wait in a step
-- column stddev_ns: the sample standard deviation
-- column max_ns: the longest wait
-- column time_fraction: share of the rank's time spent waiting for the loader
SELECT rank, host,
    avg(dataload_ns)::BIGINT AS mean_ns,
    stddev_samp(dataload_ns)::BIGINT AS stddev_ns,
    max(dataload_ns) AS max_ns,
    sum(dataload_ns) / nullif(sum(step_ns), 0) AS time_fraction
FROM steps LEFT JOIN ranks USING (job, rank)
WHERE job = $job AND dataload_ns IS NOT NULL
GROUP BY rank, host
ORDER BY mean_ns DESC, rank
