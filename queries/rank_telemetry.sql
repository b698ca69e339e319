-- What did each rank's GPU report during its steps, and does that track the rank's work?
--
-- Each GPU sample is matched to the step that the GPU's rank was running. This needs the rank's
-- host and GPU index, and assumes that steps and samples were timed by the same clock. Counters and
-- bit masks are left out. For speed, the join goes through time slots of one mean step, which
-- avoids sorting the samples.
--
-- param job VARCHAR: the job
-- column rank: global rank
-- column metric: what was measured
-- column samples: readings taken during its steps
-- column mean: their mean
-- column low: the least
-- column high: the greatest
-- column correlation: Pearson's r of a reading and its step's work; null if either is constant
WITH placed AS (
    SELECT rank, regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') AS machine, gpu
    FROM ranks WHERE job = $job
), timed AS NOT MATERIALIZED (
    FROM steps WHERE job = $job AND start_ns IS NOT NULL
), extent AS (
    SELECT greatest(avg(step_ns), 1)::BIGINT AS slot_ns FROM timed
), slots AS (
    SELECT rank, start_ns, step_ns, work_ns,
        unnest(range(start_ns // slot_ns, (start_ns + step_ns - 1) // slot_ns + 1)) AS slot
    FROM timed, extent
), samples AS (
    SELECT rank, metric, value, time_ns, time_ns // (SELECT slot_ns FROM extent) AS slot
    FROM telemetry JOIN placed
        ON regexp_extract(lower(host), '^[0-9.]+$|^[^.]*') = machine AND telemetry.gpu = placed.gpu
    WHERE NOT (ends_with(metric, '_total') OR metric IN ('clock_reasons_mask', 'xid_last_code'))
      AND time_ns BETWEEN (SELECT min(start_ns) FROM timed)
          AND (SELECT max(start_ns + step_ns) FROM timed)
)
SELECT rank, metric,
    count(*) AS samples,
    avg(value) AS mean,
    min(value) AS low,
    max(value) AS high,
    nullif(corr(value, work_ns), 'nan'::DOUBLE) AS correlation
FROM samples JOIN slots USING (rank, slot)
WHERE time_ns >= start_ns AND time_ns < start_ns + step_ns
GROUP BY rank, metric
ORDER BY rank, metric
