-- Where were the longest stalls for input, garbage collection and checkpoints?
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column step: step number
-- column rank: the rank that stalled
-- column cause: dataload, gc or checkpoint
-- column stall_ns: how long it stalled in that step
-- column step_fraction: that time as a share of its step
WITH parts AS (
    SELECT step, rank, step_ns, dataload_ns AS dataload, gc_ns AS gc, checkpoint_ns AS "checkpoint"
    FROM steps
    WHERE job = $job
)
SELECT step, rank, cause, stall_ns, stall_ns / nullif(step_ns, 0) AS step_fraction
FROM parts UNPIVOT (stall_ns FOR cause IN (dataload, gc, "checkpoint"))
WHERE stall_ns > 0
ORDER BY stall_ns DESC, step, rank, cause
LIMIT $top
