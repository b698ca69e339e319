-- Which single collectives took longest, and was it waiting or the network?
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column step: the step it belongs to
-- column comm: its communicator
-- column seq: its number on that communicator
-- column op: the operation
-- column bytes: its size
-- column longest_ns: the longest time that a member spent in it
-- column wait_ns: the longest wait for other members
-- column transfer_ns: the shortest transfer, which is the network's part
-- column last_rank: the member that waited least; null if none waited longer than another
SELECT min(step) AS step, comm, seq,
    max(op) AS op,
    max(bytes) AS bytes,
    max(duration_ns) AS longest_ns,
    max(c.wait_ns) AS wait_ns,
    min(transfer_ns) AS transfer_ns,
    CASE WHEN max(c.wait_ns) > min(c.wait_ns)
        THEN first(rank ORDER BY c.wait_ns, rank)
    END AS last_rank
FROM collectives AS c
WHERE job = $job AND seq IS NOT NULL
GROUP BY comm, seq
ORDER BY longest_ns DESC, comm, seq
LIMIT $top
