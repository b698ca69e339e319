-- In which steps did some ranks get far more tokens than others?
--
-- Needs a `tokens` column in the input. A correlation near 1 says that the data explains who was
-- slow, and not the hardware.
--
-- param job VARCHAR: the job
-- param top INTEGER = 20: how many rows to show
-- column step: step number
-- column fullest_rank: the rank with the most tokens
-- column max_tokens: its tokens
-- column times_mean: its tokens divided by the mean of all ranks
-- column work_correlation: correlation of tokens and work across ranks; null if either is constant
SELECT step,
    arg_max(rank, (tokens, -rank)) AS fullest_rank,
    max(tokens) AS max_tokens,
    max(tokens) / nullif(avg(tokens), 0) AS times_mean,
    nullif(corr(tokens, work_ns), 'nan') AS work_correlation
FROM steps
WHERE job = $job AND tokens IS NOT NULL
GROUP BY step
ORDER BY times_mean DESC, step
LIMIT $top
