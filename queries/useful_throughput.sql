-- How many useful steps and tokens does the job get through in each hour?
--
-- A step that a restart ran again counts once, in the hour in which its last run ended. Hours count
-- from the job's first step. If the input has no start times, each step is taken to start when the
-- one before it ends. The last hour may be partial. In a pipeline every stage sees the same tokens,
-- so only the stage with the most is counted.
--
-- param job VARCHAR: the job
-- column hour: hours since the first step began, from 0
-- column useful_steps: steps that were kept
-- column tokens: the tokens in them
WITH by_stage AS (
    SELECT step, max(step_ns) AS length, max(start_ns + step_ns) AS end_ns, sum(tokens) AS tokens
    FROM steps LEFT JOIN ranks USING (job, rank)
    WHERE job = $job
    GROUP BY step, stage
), origin AS (
    SELECT min(start_ns) AS start_ns
    FROM (FROM steps WHERE job = $job UNION ALL FROM redone_steps WHERE job = $job)
), by_step AS (
    SELECT max(tokens) AS tokens, coalesce(
        max(end_ns) - (FROM origin), sum(max(length)) OVER (ORDER BY step)) AS elapsed_ns
    FROM by_stage
    GROUP BY step
)
SELECT (greatest(elapsed_ns - 1, 0) // 3600000000000)::BIGINT AS hour,
    count(*) AS useful_steps,
    sum(by_step.tokens) AS tokens
FROM by_step
GROUP BY hour
ORDER BY hour
