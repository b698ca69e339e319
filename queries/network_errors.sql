-- Where are packets retransmitted, links failing or ports congested?
--
-- One row for each counter that rose. InfiniBand's narrow counters stop at their maximum, and then
-- show no increase. RDMA traffic does not show in TCP's counters.
--
-- param job VARCHAR = NULL: only this job's hosts, from a minute before the job to a minute after
-- column host: the machine
-- column gpu: GPU index, for NVLink and PCIe
-- column device: the NIC and port
-- column kind: retransmission, congestion or link_error
-- column metric: the counter
-- column increase: how much it rose
-- column per_second: the same, over the time sampled
WITH samples AS (
    SELECT host, gpu, device, metric, value, time_ns,
        -- A counter that falls has been reset, and all of its new count is an increase.
        value - if(value < lag(value) OVER series, 0, lag(value) OVER series) AS increase,
        (time_ns - lag(time_ns) OVER series) / 1e9 AS seconds
    FROM telemetry
    WHERE regexp_matches(metric,
        '^(ib|net|tcp|nvlink|pcie)_.*(errors|downs|recoveries|replays|timeouts|retransmits'
        || '|discards|drops|wait_ticks|notices|marks)_total$')
      AND ($job IS NULL OR (
        time_ns BETWEEN (SELECT start_ns - 60000000000 FROM jobs WHERE job = $job)
            AND (SELECT end_ns + 60000000000 FROM jobs WHERE job = $job)
        -- Short and full names of a host match.
        AND regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') IN (
            SELECT regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') FROM ranks WHERE job = $job)))
    WINDOW series AS (PARTITION BY host, gpu, device, metric ORDER BY time_ns)
)
SELECT host, gpu, device,
    CASE
        WHEN regexp_matches(metric, 'retransmits|timeouts|sequence') THEN 'retransmission'
        WHEN regexp_matches(metric, 'discards|drops|wait_ticks|notices|marks') THEN 'congestion'
        ELSE 'link_error'
    END AS kind,
    metric,
    sum(samples.increase) AS increase,
    sum(samples.increase) / nullif(sum(seconds), 0) AS per_second
FROM samples
GROUP BY host, gpu, device, metric
HAVING sum(samples.increase) > 0
ORDER BY kind, metric, increase DESC, host, gpu, device
