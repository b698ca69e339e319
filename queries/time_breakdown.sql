-- Where does each rank's step go?
--
-- Means over the steps, for the ranks with the most work. What the input did not measure is null.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: rows to show
-- column rank: global rank
-- column step_ns: the whole step
-- column work_ns: all but exposed communication
-- column compute_ns: the device was busy
-- column dataload_ns: it waited for input
-- column gc_ns: it waited for garbage collection
-- column checkpoint_ns: it waited for a save
-- column wait_ns: it waited for peers
-- column transfer_ns: the rest of exposed communication
SELECT rank,
    avg(step_ns)::BIGINT AS step_ns,
    avg(work_ns)::BIGINT AS work_ns,
    avg(compute_ns)::BIGINT AS compute_ns,
    avg(dataload_ns)::BIGINT AS dataload_ns,
    avg(gc_ns)::BIGINT AS gc_ns,
    avg(checkpoint_ns)::BIGINT AS checkpoint_ns,
    avg(wait_ns)::BIGINT AS wait_ns,
    avg(steps.comm_ns - steps.wait_ns)::BIGINT AS transfer_ns
FROM steps
WHERE job = $job
GROUP BY rank
ORDER BY work_ns DESC, rank
LIMIT $top
