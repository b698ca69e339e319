-- How long do reads and writes take on each disk and mount?
--
-- From node_exporter's disk and NFS counters, and from `storage_latency_ms` in a plain table.
--
-- param job VARCHAR = NULL: only this job's hosts, from a minute before the job to a minute after
-- column host: the machine
-- column device: the disk, or the NFS export and operation
-- column kind: disk_read, disk_write, nfs_request or storage
-- column operations: how many; null if the input gives only a latency
-- column mean_ms: mean time of an operation
-- column worst_ms: the same in the worst interval between two samples
WITH samples AS (
    SELECT host, gpu, device, metric, value, time_ns,
        -- A counter that falls has been reset, and all of its new count is an increase.
        value - if(value < lag(value) OVER series, 0, lag(value) OVER series) AS increase,
        (time_ns - lag(time_ns) OVER series) / 1e9 AS seconds
    FROM telemetry
    WHERE regexp_matches(metric, '^((disk_read|disk_write|nfs_request)_?s_total|storage_latency_ms)$')
      AND ($job IS NULL OR (
        time_ns BETWEEN (SELECT start_ns - 60000000000 FROM jobs WHERE job = $job)
            AND (SELECT end_ns + 60000000000 FROM jobs WHERE job = $job)
        -- Short and full names of a host match.
        AND regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') IN (
            SELECT regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') FROM ranks WHERE job = $job)))
    WINDOW series AS (PARTITION BY host, gpu, device, metric ORDER BY time_ns)
), intervals AS (
    SELECT host, device, regexp_replace(metric, '_?s_total$', '') AS kind,
        sum(increase) FILTER (NOT ends_with(metric, '_s_total')) AS done,
        sum(increase) FILTER (ends_with(metric, '_s_total')) * 1000 / nullif(done, 0) AS latency_ms
    FROM samples WHERE metric != 'storage_latency_ms'
    GROUP BY host, device, kind, time_ns
    UNION ALL
    SELECT host, device, 'storage', NULL, value FROM samples WHERE metric = 'storage_latency_ms'
)
SELECT host, device, kind,
    sum(done) AS operations,
    sum(latency_ms * coalesce(done, 1)) / sum(coalesce(done, 1)) AS mean_ms,
    max(latency_ms) AS worst_ms
FROM intervals
WHERE latency_ms IS NOT NULL
GROUP BY host, device, kind
ORDER BY mean_ms DESC, host, device, kind
