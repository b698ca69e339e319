-- Which jobs ran on one machine, and was it blamed in them?
--
-- param host VARCHAR: the machine, spelled as in the `ranks` table
-- column job: the job, latest first
-- column start_ns: Unix time at which its recording starts
-- column ranks: its ranks on the machine
-- column causes: causes of findings that name the machine; null with none, or with no diagnosis
-- column lost_gpu_hours: what those findings cost
WITH placed AS (
    SELECT job, list(rank ORDER BY rank) AS ranks FROM ranks WHERE host = $host GROUP BY job
), blamed AS (
    SELECT job, list(DISTINCT cause ORDER BY cause) AS causes, sum(lost_gpu_hours) AS lost_gpu_hours
    FROM findings
    WHERE list_contains(hosts, $host)
    GROUP BY job
)
SELECT job, start_ns, ranks, causes, lost_gpu_hours
FROM placed JOIN jobs USING (job) LEFT JOIN blamed USING (job)
ORDER BY start_ns DESC, job
