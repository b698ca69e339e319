-- How long does one kernel take on each rank?
--
-- Each name and shape is compared separately. Overlapping communication slows any kernel, so
-- `clear_mean_ns` is the fairer figure where there is one.
--
-- param job VARCHAR: the job
-- param name VARCHAR: any part of the kernel's name, in upper or lower case
-- param top INTEGER = 20: how many rows to show
-- column name: the kernel
-- column shape: its input shapes or launch grid
-- column rank: global rank
-- column host: its machine
-- column calls: how many times it ran there
-- column mean_ns: time of one call
-- column clear_mean_ns: the same, for calls that overlapped no communication
-- column times_median: `mean_ns` divided by the median of all ranks
WITH by_rank AS (
    SELECT name, shape, rank, host,
        sum(k.calls)::BIGINT AS calls,
        sum(total_ns) / sum(k.calls) AS mean,
        sum(clear_ns) / nullif(sum(clear_calls), 0) AS clear_mean
    FROM kernels AS k LEFT JOIN ranks USING (job, rank)
    WHERE job = $job AND contains(lower(name), lower($name))
    GROUP BY name, shape, rank, host
)
SELECT name, shape, rank, host, calls,
    mean::BIGINT AS mean_ns,
    clear_mean::BIGINT AS clear_mean_ns,
    mean / nullif(median(mean) OVER (PARTITION BY name, shape), 0) AS times_median
FROM by_rank
ORDER BY times_median DESC, name, shape, rank
LIMIT $top
