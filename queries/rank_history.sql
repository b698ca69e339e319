-- When did one rank fall behind its peers?
--
-- Its peers are the other ranks of its pipeline stage.
--
-- param job VARCHAR: the job
-- param rank INTEGER: the rank to follow
-- column step: step number
-- column work_ns: the rank's work
-- column peer_work_ns: the median work of its peers
-- column excess_fraction: how far its work was above that median, as a share of the median
-- column wait_ns: time it waited for others
WITH same_stage AS (
    SELECT rank, step, work_ns, wait_ns
    FROM steps LEFT JOIN ranks USING (job, rank)
    WHERE job = $job
        AND stage IS NOT DISTINCT FROM (SELECT stage FROM ranks WHERE job = $job AND rank = $rank)
), peers AS (
    SELECT step, median(work_ns) AS median_ns FROM same_stage WHERE rank <> $rank GROUP BY step
)
SELECT step, work_ns,
    median_ns::BIGINT AS peer_work_ns,
    work_ns / nullif(median_ns, 0) - 1 AS excess_fraction,
    wait_ns
FROM same_stage LEFT JOIN peers USING (step)
WHERE rank = $rank
ORDER BY step
