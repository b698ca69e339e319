-- Which kernels take the most time?
--
-- param job VARCHAR: the job
-- param rank INTEGER = NULL: one rank; all by default
-- param top INTEGER = 20: how many rows to show
-- column name: the kernel, or the operator in a CPU-only trace
-- column calls: how many times it ran
-- column total_ns: time of all those calls
-- column mean_ns: time of one call
-- column time_fraction: its share of all kernel time
SELECT name,
    sum(k.calls)::BIGINT AS calls,
    sum(k.total_ns)::BIGINT AS total_ns,
    (sum(k.total_ns) / sum(k.calls))::BIGINT AS mean_ns,
    sum(k.total_ns) / nullif(sum(sum(k.total_ns)) OVER (), 0) AS time_fraction
FROM kernels AS k
WHERE job = $job AND rank = coalesce($rank, rank)
GROUP BY name
ORDER BY total_ns DESC, name
LIMIT $top
