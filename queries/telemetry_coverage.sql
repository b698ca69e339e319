-- Which metrics were collected, on how many hosts, and when?
--
-- A metric that is absent here was not collected, which says nothing about health.
--
-- param job VARCHAR = NULL: only this job's hosts, from a minute before the job to a minute after
-- column metric: its name
-- column hosts: hosts that report it
-- column series: distinct hosts, GPUs and devices
-- column samples: readings
-- column first_ns: Unix time of the first
-- column last_ns: Unix time of the last
SELECT metric,
    count(DISTINCT host) AS hosts,
    count(DISTINCT (host, gpu, device)) AS series,
    count(*) AS samples,
    min(time_ns) AS first_ns,
    max(time_ns) AS last_ns
FROM telemetry
WHERE ($job IS NULL OR (
        time_ns BETWEEN (SELECT start_ns - 60000000000 FROM jobs WHERE job = $job)
            AND (SELECT end_ns + 60000000000 FROM jobs WHERE job = $job)
        -- Short and full names of a host match.
        AND regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') IN (
            SELECT regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') FROM ranks WHERE job = $job)))
GROUP BY metric
ORDER BY metric
