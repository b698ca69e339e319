-- What has cost the most GPU-hours, across all diagnosed jobs?
--
-- param cause VARCHAR = NULL: one cause; all by default
-- param top INTEGER = 20: how many rows to show
-- column job: the job
-- column cause: what is wrong
-- column ranks: the culprits
-- column hosts: their machines
-- column lost_fraction: share of the job's recorded time that a fix would save
-- column lost_gpu_hours: the same, in GPU-hours
-- column action: what to do
SELECT job, cause, ranks, hosts, lost_fraction, lost_gpu_hours, action
FROM findings
WHERE $cause IS NULL OR cause = $cause
ORDER BY lost_gpu_hours DESC, job, cause
LIMIT $top
