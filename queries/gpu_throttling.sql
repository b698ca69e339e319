-- Which GPUs run hot, clocked down or throttled?
--
-- The slowest clocks come first. Null means that the metric was not collected. A clock that is low
-- because the GPU is idle, or because of an application clock setting, does not count as
-- throttling.
--
-- param job VARCHAR = NULL: only this job's hosts, from a minute before the job to a minute after
-- column host: the machine
-- column gpu: GPU index on it
-- column mean_sm_clock_mhz: mean SM clock
-- column min_sm_clock_mhz: lowest SM clock
-- column max_temperature_c: highest GPU temperature
-- column mean_power_w: mean power draw
-- column thermal_share: share of samples that give heat as a reason for a lower clock
-- column power_share: share of samples that give a power cap or power brake as the reason
-- column thermal_throttle_s: time throttled by heat, from the GPU's own counter
-- column power_throttle_s: time throttled by the power cap, from the GPU's own counter
WITH samples AS (
    SELECT host, gpu, device, metric, value, time_ns,
        -- A counter that falls has been reset, and all of its new count is an increase.
        value - if(value < lag(value) OVER series, 0, lag(value) OVER series) AS increase,
        (time_ns - lag(time_ns) OVER series) / 1e9 AS seconds
    FROM telemetry
    WHERE metric IN ('sm_clock_mhz', 'gpu_temperature_c', 'power_w', 'clock_reasons_mask',
        'thermal_throttle_s_total', 'power_throttle_s_total')
      AND ($job IS NULL OR (
        time_ns BETWEEN (SELECT start_ns - 60000000000 FROM jobs WHERE job = $job)
            AND (SELECT end_ns + 60000000000 FROM jobs WHERE job = $job)
        -- Short and full names of a host match.
        AND regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') IN (
            SELECT regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') FROM ranks WHERE job = $job)))
    WINDOW series AS (PARTITION BY host, gpu, device, metric ORDER BY time_ns)
)
SELECT host, gpu,
    avg(value) FILTER (metric = 'sm_clock_mhz') AS mean_sm_clock_mhz,
    min(value) FILTER (metric = 'sm_clock_mhz') AS min_sm_clock_mhz,
    max(value) FILTER (metric = 'gpu_temperature_c') AS max_temperature_c,
    avg(value) FILTER (metric = 'power_w') AS mean_power_w,
    avg(((try_cast(value AS BIGINT) & (32 + 64)) != 0)::INT)
        FILTER (metric = 'clock_reasons_mask') AS thermal_share,
    avg(((try_cast(value AS BIGINT) & (4 + 128)) != 0)::INT)
        FILTER (metric = 'clock_reasons_mask') AS power_share,
    sum(increase) FILTER (metric = 'thermal_throttle_s_total') AS thermal_throttle_s,
    sum(increase) FILTER (metric = 'power_throttle_s_total') AS power_throttle_s
FROM samples
GROUP BY host, gpu
ORDER BY mean_sm_clock_mhz, host, gpu
