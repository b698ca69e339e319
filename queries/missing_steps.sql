-- Which ranks lack steps that others recorded?
--
-- A rank whose `last_step` is early may have hung or died first. Ranks with no data at all are
-- listed too, except in an op log, which records only one rank of each tensor-parallel group.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column rank: global rank
-- column host: its machine
-- column missing: steps that some other rank has and it lacks
-- column first_step: its first step
-- column last_step: its last step
WITH recorded AS (
    SELECT rank, count(*) AS steps, min(step) AS first_step, max(step) AS last_step
    FROM steps
    WHERE job = $job
    GROUP BY rank
), expected AS (
    SELECT unnest(range(world_size))::INTEGER AS rank FROM jobs WHERE job = $job AND source <> 'op_log'
    UNION
    SELECT rank FROM recorded
)
SELECT rank, host,
    (SELECT count(DISTINCT step) FROM steps WHERE job = $job) - coalesce(steps, 0) AS missing,
    first_step, last_step
FROM expected
    LEFT JOIN recorded USING (rank)
    LEFT JOIN (SELECT rank, host FROM ranks WHERE job = $job) USING (rank)
WHERE missing > 0
ORDER BY missing DESC, rank
LIMIT $top
