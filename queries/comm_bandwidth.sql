-- What bandwidth does each communicator reach, once waiting is taken out?
--
-- An operation's time is the shortest transfer time among its members. Bus bandwidth is computed as
-- in nccl-tests, so it can be compared with a link's speed. Compare only rows that have the same
-- dimension and operation.
--
-- param job VARCHAR: the job
-- param min_bytes BIGINT = 0: leave out smaller operations, which measure latency
-- column comm: the communicator
-- column dimension: the kind of parallelism that it serves
-- column size: how many members it has
-- column op: the operation
-- column operations: how many were measured
-- column median_bytes: their median size
-- column algorithm_gb_per_s: total bytes divided by total time, in 10^9 bytes a second
-- column bus_gb_per_s: the same, scaled for the operation and the number of members
WITH operations AS (
    -- The two ends of a send and receive are one operation.
    SELECT comm, max(op) AS op, max(bytes) AS bytes, min(transfer_ns) AS transfer_ns
    FROM collectives
    WHERE job = $job AND seq IS NOT NULL AND transfer_ns > 0
    GROUP BY comm, seq
)
SELECT comm, dimension, size, op,
    count(*) AS operations,
    median(bytes)::BIGINT AS median_bytes,
    sum(bytes) / sum(transfer_ns) AS algorithm_gb_per_s,
    algorithm_gb_per_s * CASE
        WHEN op = 'all_reduce' THEN 2 * (size - 1) / size
        WHEN op IN ('all_gather', 'reduce_scatter', 'all_to_all', 'gather', 'scatter')
            THEN (size - 1) / size
        ELSE 1
    END AS bus_gb_per_s
FROM operations LEFT JOIN (SELECT * FROM communicators WHERE job = $job) USING (comm)
WHERE bytes >= $min_bytes
GROUP BY comm, dimension, size, op
ORDER BY dimension, op, bus_gb_per_s, comm
