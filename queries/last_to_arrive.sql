-- Who keeps each communicator waiting?
--
-- The last member to reach a collective is the one that waits least. It is charged with the time
-- between the second-last arrival and its own. It may itself have been held up in another
-- communicator. Sends and receives are left out.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column comm: the communicator
-- column dimension: the kind of parallelism that it serves
-- column rank: the late member
-- column times_last: collectives that it reached last, not counting ties
-- column last_fraction: the same, as a share of the communicator's matched collectives
-- column held_up_ns: total time in which all the others waited for it alone
WITH operations AS (
    SELECT comm, arg_min(rank, wait_ns) AS rank, min(wait_ns, 2) AS least_waits,
        count(*) OVER (PARTITION BY comm) AS matched
    FROM collectives
    WHERE job = $job AND seq IS NOT NULL AND wait_ns IS NOT NULL AND op NOT IN ('send', 'recv')
    GROUP BY comm, seq
    HAVING count(*) > 1
)
SELECT comm, dimension, rank,
    count(*) AS times_last,
    count(*) / matched AS last_fraction,
    sum(least_waits[2] - least_waits[1])::BIGINT AS held_up_ns
FROM operations LEFT JOIN (SELECT * FROM communicators WHERE job = $job) USING (comm)
WHERE least_waits[2] > least_waits[1]
GROUP BY comm, dimension, rank, matched
ORDER BY held_up_ns DESC, comm, rank
LIMIT $top
