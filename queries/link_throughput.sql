-- How much do the NICs and PCIe links carry?
--
-- Rates are in 10^9 bytes a second. A peak is the highest mean rate between two samples, so short
-- bursts are smoothed away.
--
-- param job VARCHAR = NULL: only this job's hosts, from a minute before the job to a minute after
-- column host: the machine
-- column gpu: GPU index, for PCIe
-- column device: the NIC and port
-- column link: ib, net or pcie
-- column direction: tx for sent, rx for received
-- column mean_gb_per_s: the mean rate
-- column peak_gb_per_s: the highest rate
WITH samples AS (
    SELECT host, gpu, device, metric, value, time_ns,
        -- A counter that falls has been reset, and all of its new count is an increase.
        value - if(value < lag(value) OVER series, 0, lag(value) OVER series) AS increase,
        (time_ns - lag(time_ns) OVER series) / 1e9 AS seconds
    FROM telemetry
    WHERE regexp_matches(metric, '^(ib|net|pcie)_[rt]x_bytes_(total|per_s)$')
      AND ($job IS NULL OR (
        time_ns BETWEEN (SELECT start_ns - 60000000000 FROM jobs WHERE job = $job)
            AND (SELECT end_ns + 60000000000 FROM jobs WHERE job = $job)
        -- Short and full names of a host match.
        AND regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') IN (
            SELECT regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') FROM ranks WHERE job = $job)))
    WINDOW series AS (PARTITION BY host, gpu, device, metric ORDER BY time_ns)
), rates AS (
    SELECT host, gpu, device, metric,
        if(metric LIKE '%total', increase / nullif(seconds, 0), value) / 1e9 AS rate,
        if(metric LIKE '%total', seconds, 1) AS weight
    FROM samples
)
SELECT host, gpu, device,
    split_part(metric, '_', 1) AS link,
    split_part(metric, '_', 2) AS direction,
    sum(rate * weight) / sum(weight) AS mean_gb_per_s,
    max(rate) AS peak_gb_per_s
FROM rates
WHERE rate IS NOT NULL
GROUP BY host, gpu, device, metric
ORDER BY link, direction, mean_gb_per_s, host, gpu, device
