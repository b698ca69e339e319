-- How long do checkpoints hold the job up, and how much does that vary?
--
-- A save's length is the longest time that any rank spent on it.
--
-- param job VARCHAR: the job
-- column saves: steps with a checkpoint
-- column every_steps: the median number of steps from one save to the next
-- column mean_ns: the mean length of a save
-- column stddev_ns: the sample standard deviation
-- column max_ns: the longest save
-- column longest_step: the step of that save
-- column time_fraction: share of the recorded time spent saving
WITH by_step AS (
    SELECT step, max(step_ns) AS length, max(checkpoint_ns) AS saving
    FROM steps WHERE job = $job GROUP BY step
), saved AS (
    SELECT step, saving, step - lag(step) OVER (ORDER BY step) AS apart
    FROM by_step WHERE saving > 0
)
SELECT count(*) AS saves,
    median(apart) AS every_steps,
    avg(saving)::BIGINT AS mean_ns,
    stddev_samp(saving)::BIGINT AS stddev_ns,
    max(saving) AS max_ns,
    arg_max(step, saving) AS longest_step,
    sum(saving) / (SELECT nullif(sum(length), 0) FROM by_step) AS time_fraction
FROM saved
