-- When did Slurm start a job again, and which nodes were replaced?
--
-- One row for each attempt of the jobs that had several. Needs the output of `sacct -D`.
--
-- param job VARCHAR = NULL: only the Slurm jobs ingested with this job
-- param id VARCHAR = NULL: only this Slurm job id
-- column scheduler_job: Slurm's job id
-- column attempt: its number, from 1
-- column start_ns: Unix time at which it started
-- column state: how it ended, or RUNNING
-- column ran_ns: how long it ran; null if it still does
-- column down_ns: time since the attempt before it ended
-- column removed: hosts of the attempt before that this one lacks
-- column added: hosts that are new in this one
WITH attempts AS (
    SELECT scheduler_job, start_ns, end_ns, state, hosts,
        row_number() OVER in_order AS attempt,
        lag(end_ns) OVER in_order AS stopped_ns,
        lag(hosts, 1, hosts) OVER in_order AS earlier
    FROM allocations
    WHERE scheduler = 'slurm' AND start_ns IS NOT NULL
      AND ($job IS NULL OR job = $job)
      AND ($id IS NULL OR scheduler_job = $id)
    WINDOW in_order AS (PARTITION BY scheduler_job ORDER BY start_ns)
    QUALIFY count(*) OVER (PARTITION BY scheduler_job) > 1
)
SELECT scheduler_job, attempt, start_ns, state,
    end_ns - start_ns AS ran_ns,
    start_ns - stopped_ns AS down_ns,
    [host FOR host IN earlier IF NOT list_contains(hosts, host)] AS removed,
    [host FOR host IN hosts IF NOT list_contains(earlier, host)] AS added
FROM attempts
ORDER BY scheduler_job, attempt
