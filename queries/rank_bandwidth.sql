-- How long do collectives take on each rank, and what bus bandwidth does it see?
--
-- Bandwidth is computed from the whole duration, including waiting, as NCCL's own tools do. The
-- rank that arrives last waits least, so the rank with the shortest times and the highest bandwidth
-- is the late one, not the best.
--
-- param job VARCHAR: the job
-- column rank: global rank
-- column op: the operation
-- column operations: how many
-- column mean_ns: their mean duration
-- column mean_wait_ns: the part of that spent waiting for other members
-- column bus_gb_per_s: bytes divided by time, scaled as in nccl-tests, in 10^9 bytes a second
WITH scaled AS (
    SELECT rank, op, duration_ns, wait_ns, bytes * CASE
        WHEN op = 'all_reduce' THEN 2 * (size - 1) / size
        WHEN op IN ('all_gather', 'reduce_scatter', 'all_to_all', 'gather', 'scatter')
            THEN (size - 1) / size
        ELSE 1
    END AS bus_bytes
    FROM collectives LEFT JOIN communicators USING (job, comm)
    WHERE job = $job
)
SELECT rank, op,
    count(*) AS operations,
    avg(duration_ns)::BIGINT AS mean_ns,
    avg(wait_ns)::BIGINT AS mean_wait_ns,
    sum(bus_bytes) / nullif(sum(duration_ns) FILTER (bus_bytes IS NOT NULL), 0) AS bus_gb_per_s
FROM scaled
GROUP BY rank, op
ORDER BY op, rank
