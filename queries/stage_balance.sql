-- Is the work spread evenly over the pipeline's stages?
--
-- A heavy stage calls for moving layers, not for draining a machine. The result is empty for a job
-- without a pipeline.
--
-- param job VARCHAR: the job
-- column stage: pipeline stage
-- column ranks: how many ranks it has
-- column median_work_ns: median work of one rank in one step
-- column times_lightest: that work divided by the lightest stage's
-- column wait_fraction: share of its measured time spent waiting for peers
SELECT stage,
    count(DISTINCT rank) AS ranks,
    median(work_ns)::BIGINT AS median_work_ns,
    median(work_ns) / nullif(min(median(work_ns)) OVER (), 0) AS times_lightest,
    sum(wait_ns) / nullif(sum(step_ns) FILTER (wait_ns IS NOT NULL), 0) AS wait_fraction
FROM steps JOIN ranks USING (job, rank)
WHERE job = $job AND stage IS NOT NULL
GROUP BY stage
ORDER BY stage
