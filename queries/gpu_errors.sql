-- Which GPUs had ECC errors or Xids?
--
-- An ECC count is how much the counter rose while it was sampled. Xids come from the kernel log or
-- from DCGM. DCGM reports only the latest Xid, so it misses repeats of the same one.
--
-- param job VARCHAR = NULL: only this job's hosts, from a minute before the job to a minute after
-- column host: the machine
-- column gpu: GPU index on it; null if no telemetry gives the index of its PCI address
-- column pci: the address in the kernel log
-- column error: the counter that rose, or the source of an Xid
-- column xid: the Xid's number
-- column errors: how many
-- column first_ns: Unix time at which the first was seen
-- column last_ns: Unix time at which the last was seen
WITH samples AS (
    SELECT host, gpu, device, metric, value, time_ns,
        -- A counter that falls has been reset, and all of its new count is an increase.
        value - if(value < lag(value) OVER series, 0, lag(value) OVER series) AS increase,
        lag(time_ns) OVER series IS NULL AS is_first
    FROM telemetry
    WHERE (metric LIKE 'ecc%total' OR metric LIKE 'rows_remapped%' OR metric = 'xid_last_code')
      AND ($job IS NULL OR (
        time_ns BETWEEN (SELECT start_ns - 60000000000 FROM jobs WHERE job = $job)
            AND (SELECT end_ns + 60000000000 FROM jobs WHERE job = $job)
        -- Short and full names of a host match.
        AND regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') IN (
            SELECT regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') FROM ranks WHERE job = $job)))
    WINDOW series AS (PARTITION BY host, gpu, device, metric ORDER BY time_ns)
), first_xids AS (
    -- The DCGM exporter has no Xid series for a GPU until its first Xid. So a series is news if the
    -- scrapes that hold it began before it did.
    SELECT DISTINCT host, gpu, xid.time_ns, xid.value
    FROM samples AS xid JOIN telemetry AS other USING (host, gpu)
    WHERE xid.metric = 'xid_last_code' AND is_first AND xid.value > 0
      AND other.time_ns BETWEEN xid.time_ns - 600000000000 AND xid.time_ns
    GROUP BY host, gpu, xid.time_ns, xid.value, other.metric
    HAVING bool_or(other.time_ns = xid.time_ns) AND bool_or(other.time_ns < xid.time_ns)
       AND NOT EXISTS (
        FROM telemetry AS earlier
        WHERE earlier.metric = 'xid_last_code' AND earlier.host = xid.host
          AND earlier.gpu = xid.gpu AND earlier.time_ns < xid.time_ns AND earlier.value = xid.value)
), addresses AS (
    SELECT regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') AS machine, pci,
        arg_max(gpu, time_ns) AS gpu
    FROM gpus
    GROUP BY machine, pci
), logged AS (
    SELECT host, regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') AS machine, device AS pci,
        code, repeats, time_ns
    FROM cluster_events
    WHERE kind = 'xid' AND ($job IS NULL OR (
        time_ns BETWEEN (SELECT start_ns - 60000000000 FROM jobs WHERE job = $job)
            AND (SELECT end_ns + 60000000000 FROM jobs WHERE job = $job)
        -- Short and full names of a host match.
        AND regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') IN (
            SELECT regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') FROM ranks WHERE job = $job)))
), found AS (
    SELECT host, gpu, NULL AS pci, metric AS error, time_ns,
        if(metric = 'xid_last_code', try_cast(value AS INTEGER), NULL) AS xid,
        if(metric = 'xid_last_code', 1, increase) AS errors
    FROM samples WHERE increase > 0
    UNION ALL
    SELECT host, gpu, NULL, 'xid_last_code', time_ns, try_cast(value AS INTEGER), 1 FROM first_xids
    UNION ALL
    SELECT host, gpu, pci, 'kernel log', time_ns, code, repeats
    FROM logged LEFT JOIN addresses USING (machine, pci)
)
SELECT host, gpu, pci, error, xid,
    sum(errors) AS errors, min(time_ns) AS first_ns, max(time_ns) AS last_ns
FROM found
GROUP BY host, gpu, pci, error, xid
ORDER BY host, gpu, error, xid
