-- What took longest on one rank in one step?
--
-- Spans nest, so their times overlap and do not add up to the step.
--
-- param job VARCHAR: the job
-- param rank INTEGER: the rank
-- param step BIGINT: the step
-- param top INTEGER = 20: how many rows to show
-- column kind: what sort of span it is
-- column name: its name in the trace
-- column on_device: whether it ran on the GPU
-- column offset_ns: its start, from the rank's first span of that step
-- column duration_ns: its length
WITH spans AS (
    SELECT *, start_ns - min(start_ns) OVER () AS offset_ns
    FROM events
    WHERE job = $job AND rank = $rank AND step = $step
)
SELECT kind, name, on_device, offset_ns, duration_ns
FROM spans
WHERE kind <> 'step'
ORDER BY duration_ns DESC, offset_ns, name
LIMIT $top
