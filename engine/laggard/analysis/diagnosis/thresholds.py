"""Every number on which a verdict turns, each with its reason.

Most limits are derived from a job's own noise; these say how much of it is too much. Sizes of
samples, which only bound the work done, stay beside the code that takes the sample.
"""

# Chance and noise

# The chance, for one test over a whole job, of taking noise for a fault.
FALSE_ALARM = 0.002
# The same where chance is not the only test: for pauses that a span names or that name no rank, and
# for a rank that is far behind all job long.
FALSE_ALARM_LENIENT = 0.02
# Spikes need only be this unlikely on a rank that is late anyway, or if they keep an exact beat.
FALSE_ALARM_WITH_OTHER_EVIDENCE = 0.2
# Until a job shows otherwise, sound machines are taken to differ by this share of their work.
SOUND_SPREAD = 0.01
# That assumption weighs as much as this many ranks.
SOUND_SPREAD_WEIGHT = 4
# The slowest and the quickest of many sound GPUs lie this far apart.
EXTREMES_SPREAD = 0.08
# A rank joins the sound ones within this share of the gap that would get it blamed. At the full
# gap, a slow rank could widen the range until it fitted.
SOUND_REACH = 0.8
# Sound ranks vary from step to step by up to this share of their work.
ORDINARY_NOISE = 0.04
# Work drifts by up to this share with temperature and data, with nothing wrong.
DRIFT = 0.08
# Bad luck comes in runs, so the mean of n steps strays by this many times noise / sqrt(n).
WANDER = 10
# A value this many standard deviations out is a spike.
FAR_OUT = 6
# A period is raised if it lies this many standard deviations above its series' level.
RAISED = 4
# Of the delays that pass some size, even heavy-tailed noise takes at most this share past twice it.
TAIL_SHARE = 0.2

# Shapes of extra time

# Extra time below this share of `min_loss` cannot become a finding, and is not looked for.
WORTH_PRICING = 0.7
# Nor is extra time below this share of a step, even with a `min_loss` of zero.
NEGLIGIBLE = 0.002
# Fewer steps than this are a short profile: they show no trend, and clear no machine.
FEWEST_STEPS = 3
# In fewer steps than this, a rank that seems slow but may be unlucky stays a suspect. Steps that
# were inferred may be the layers of one step, so a slowdown in them that ends must last as long.
FEWEST_TO_RULE_OUT = 8
# Either end of a stretch is uncertain by this share of its length. A slow start that is over
# within this share of a job is warm-up.
LOOSE_END = 0.1
# In a short profile, a delay that falls in this many separate places is no single accident.
FEWEST_OCCASIONS = 4
# The fastest ranks set the standard if they are this share of their peers. Fewer may simply have
# less to do, so it takes equal operators and twice the gap below.
SOUND_SHARE = 0.2
# Sound GPUs can differ by up to this share, so a smaller gap confirms nothing.
CLEAR_GAP = 0.05
# Extra times within this factor of each other may be one fault.
ALIKE = 1.5
# Spikes within this factor of each other are examined together.
SIZE_CLASS = 5
# A sound machine that is a little slow has up to this many times its peers' spikes.
FAR_MORE_SPIKES = 5
# When this many groups of ranks are slow one after another, the work is moving, not the fault.
FEWEST_TURNS = 3
# Pauses keep a beat if they miss it by at most this share of the interval.
OFF_THE_BEAT = 0.15
# What holds in this share of cases is a rule, such as intervals that keep a beat.
NEARLY_ALWAYS = 0.8
# What happens in more than this share of the steps is the norm and no outlier.
RARE = 0.3
# Sound links differ by less than this factor.
SLOW_LINK = 1.4
# A single step is slow if it is this share longer than usual.
BURST = 0.2
# Where a log does not give its size, a tensor-parallel group is taken to be at most one node.
LARGEST_TENSOR_GROUP = 8
# A pipeline stage may load or idle this share of a step more than the others by design.
STAGE_ROLE = 0.15

# Machine or work

# A collective slows the kernels beside it by at most this share.
OVERLAP_SLOWDOWN = 0.3
# A clock this share under the highest is being held back.
LOW_CLOCK = 0.05
# An explanation must account for this share of the extra time.
EXPLAINS = 1 / 3
# An operator has a say in whether a device is slow if it takes this share of the compute.
VOTING_OPERATOR = 0.02
# A slow device slows at least this share of its different operators.
MOST_OPERATORS = 0.75
# Operators that can be compared must take this share of the compute to confirm anything.
ENOUGH_COMPARED = 0.1
# Input is different if this share of the compute is in shapes that others do not run.
OTHER_SHAPES = 0.25
# Two series that correlate this well move together.
CORRELATED = 0.5
# With nothing known of the input, compute has uneven input if its spread, times the correlation of
# the forward and the backward pass, reaches this. Real jobs with even input show 1.7%.
UNEVEN = 0.033

# What a recording can show

# Ranks that seem to wait for less than this share of a step have their waiting counted as work.
LEAST_CREDIBLE_WAIT = 0.01
# Waits below this share of a step are doubted if own time varies on all ranks alike.
LITTLE_WAIT = 0.1
# Loading that may have overlapped the device's work is a finding only from this share of a step.
NOTABLE_LOADING = 0.1
# Even the slowest stage of a pipeline idles for this share of a step, and few other jobs do.
PIPELINE_BUBBLE = 0.2
# However heavy a stage is, it waits for this share of a lighter stage's work: up to a quarter in
# the bubble at four microbatches a stage, and the rest in the communication that any job has.
HEAVY_STAGE_WAITS = 1 / 3
# A slowdown this far beyond ordinary noise forbids "healthy", even if no cause is found.
UNEXPLAINED_SLOWDOWN = 0.1
# A last step this many times as long as the others has caught a hang.
STUCK = 20
# A replay this far from the recorded time has missed something.
POOR_REPLAY = 0.05
# Sound GPUs differ, so in every step some rank waits for at least this share of it.
LEAST_WAITING = 0.002
