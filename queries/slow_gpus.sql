-- Which ranks run the same kernels more slowly than the others?
--
-- Calls are compared only if they have the same kernel name and shape, overlapped no communication,
-- and also ran on another rank. A slow GPU is slow in nearly every kernel.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column rank: global rank
-- column host: its machine
-- column gpu: its GPU on that machine
-- column kernels: how many pairs of kernel name and shape were compared
-- column slower_kernels: those in which it was over 5% above the median rank
-- column times_median: its time for those kernels, divided by what the median rank would take
WITH by_kernel AS (
    SELECT job, rank, sum(clear_calls) AS calls, sum(clear_ns) AS spent,
        median(sum(clear_ns) / sum(clear_calls)) OVER same AS median_ns
    FROM kernels
    WHERE job = $job AND clear_calls > 0
    GROUP BY job, rank, name, shape
    WINDOW same AS (PARTITION BY name, shape)
    QUALIFY count(*) OVER same > 1
)
SELECT rank, host, gpu,
    count(*) AS kernels,
    count(*) FILTER (spent > 1.05 * calls * median_ns) AS slower_kernels,
    sum(spent) / nullif(sum(calls * median_ns), 0) AS times_median
FROM by_kernel LEFT JOIN ranks USING (job, rank)
GROUP BY rank, host, gpu
ORDER BY times_median DESC, rank
LIMIT $top
