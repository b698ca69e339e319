-- How many GPU-hours did each milestone take?
--
-- A milestone is a block of step numbers. Its cost runs from the end of the one before to the end
-- of its last step, so it includes restarts and redone steps. If the input has no start times,
-- the cost is the total length of the block's steps, including redone ones.
--
-- param job VARCHAR: the job
-- param every BIGINT = 1000: steps in a milestone
-- column first_step: first recorded step of the block
-- column last_step: last recorded step of the block
-- column gpu_hours: the job's GPU count times the hours that the block took
-- column total_gpu_hours: the same, from the start of the recording
WITH runs AS (
    SELECT *, true AS kept FROM steps WHERE job = $job
    UNION ALL
    SELECT *, false FROM redone_steps WHERE job = $job
), by_rank AS (
    SELECT step // greatest($every, 1) AS block, min(step) AS first_step, max(step) AS last_step,
        min(start_ns) AS start_ns, max(start_ns + step_ns) FILTER (kept) AS end_ns,
        sum(step_ns) AS stepping_ns
    FROM runs
    GROUP BY block, rank
), blocks AS (
    SELECT min(first_step) AS first_step, max(last_step) AS last_step, coalesce(
        max(end_ns) - min(min(start_ns)) OVER (),
        sum(max(stepping_ns)) OVER (ORDER BY block)
    ) * (SELECT world_size FROM jobs WHERE job = $job)::DOUBLE / 3.6e12 AS total
    FROM by_rank
    GROUP BY block
)
SELECT first_step, last_step,
    total - lag(total, 1, 0) OVER (ORDER BY first_step) AS gpu_hours,
    total AS total_gpu_hours
FROM blocks
ORDER BY first_step
