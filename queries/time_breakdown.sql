-- Where does each rank's step go?
--
-- Each value is a mean over the steps, and the ranks with the most work come first. What the input
-- did not measure is null. `compute_ns` is also null if it leaves no room in the step for waiting,
-- because it must then include the waiting.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column rank: global rank
-- column step_ns: the whole step
-- column work_ns: the step minus exposed communication (that which no compute overlaps)
-- column compute_ns: time in which the device was busy
-- column dataload_ns: time in which it waited for input
-- column gc_ns: time in which it waited for garbage collection
-- column checkpoint_ns: time in which it waited for a checkpoint to be saved
-- column wait_ns: time in which it waited for peers
-- column transfer_ns: the rest of exposed communication
-- column unmeasured_ns: time that may be work or waiting
WITH own AS NOT MATERIALIZED (
    SELECT *, coalesce(dataload_ns, 0) + coalesce(gc_ns, 0) + coalesce(checkpoint_ns, 0)
        + coalesce(evaluation_ns, 0) AS paused
    FROM steps WHERE job = $job
), checked AS (
    SELECT count(DISTINCT rank) > 1 AND coalesce(
        sum(compute_ns + paused + coalesce(comm_ns, 0) // 2)
            >= 0.99 * sum(step_ns) FILTER (compute_ns IS NOT NULL),
        false
    ) AND coalesce(sum(comm_ns) >= 0.02 * sum(step_ns), true) AS holds_the_wait
    FROM own
), believed AS (
    SELECT * REPLACE (if(holds_the_wait, NULL, compute_ns) AS compute_ns) FROM own, checked
), divided AS (
    SELECT *, work_ns IS NOT NULL AND coalesce(comm_ns, compute_ns) IS NOT NULL AS told
    FROM believed
)
SELECT rank,
    avg(step_ns)::BIGINT AS step_ns,
    avg(work_ns) FILTER (told)::BIGINT AS work_ns,
    avg(compute_ns)::BIGINT AS compute_ns,
    avg(dataload_ns)::BIGINT AS dataload_ns,
    avg(gc_ns)::BIGINT AS gc_ns,
    avg(checkpoint_ns)::BIGINT AS checkpoint_ns,
    avg(wait_ns)::BIGINT AS wait_ns,
    avg(divided.comm_ns - divided.wait_ns)::BIGINT AS transfer_ns,
    avg(if(told, 0, greatest(divided.step_ns - paused, 0)))::BIGINT AS unmeasured_ns
FROM divided
GROUP BY rank
ORDER BY work_ns DESC, rank
LIMIT $top
