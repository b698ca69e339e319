-- Which ranks run the same kernels more slowly than the others?
--
-- Only like is compared with like: calls of one name and shape that overlapped no communication,
-- and that at least one other rank ran. A slow device is slow in nearly every kernel.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: rows to show
-- column rank: global rank
-- column host: its machine
-- column gpu: its GPU on that machine
-- column kernels: names and shapes compared
-- column slower_kernels: those in which it was over 5% above the median rank
-- column times_median: its time for them, over the time at the median rank's pace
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
