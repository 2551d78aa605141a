"""The planner's constants. They change what learning costs, never whether its guarantee holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """All code reads this through ``Proposer.tuning``. docs/planner.md has what each heuristic saves."""

    # The pool of past episodes
    pool_steps: int = 2**18  # the most steps that it holds
    pool_numbers: int = 2**24  # the most numbers, which binds if there are many features
    saved_numbers: int = 2**19  # the most that go into a model file
    min_pool_episodes: int = 16  # it holds this many, however long they are
    max_policies: int = 5  # episodes of older policies are dropped
    age_decay: float = 0.7  # each older policy's episodes count for this share of the next one's
    max_weight: float = 5.0  # the cap on the importance weight of an action, and of a state
    max_choice: float = 10.0  # the cap on an old action's distance from today's mean, in standard deviations
    reweight_states: bool = True  # weight an older policy's states by the actions that led to them
    state_memory: float = 0.95  # in that weight, the discount for each step further back
    survival: bool = True  # allow for other actions ending episodes sooner or later
    effective_size: bool = True  # trust an older policy's episodes less if their weights are uneven
    recent_steps: int = 2**16  # the value fit, line search and rehearsal use only the newest steps,
    min_recent_episodes: int = 64  # but at least this many episodes
    full_share: float = 0.75  # a pool is emptied once the current policy's episodes fill this share of it
    banking: bool = True  # keep the gradient sums of an emptied pool

    # The value function
    lstd_lambda: float = 0.8
    ridge: float = 0.1  # in steps' worth of evidence that a weight is zero
    periodic_ridge: float = 1.0  # the same for the periodic terms
    scaling_steps: int = 4_096  # from which the inputs' mean and standard deviation are taken

    # The critic, which takes its place for a trained network with an observed window
    critic_widths: tuple[int, ...] = (64, 64)
    critic_lambda: float = 0.9
    critic_refits: int = 3  # of its targets, in each plan
    critic_draws: int = 25_600  # the steps that Adam sees after each
    critic_batch: int = 256
    critic_rate: float = 3e-3

    # The gradient
    gae_lambdas: tuple[float, ...] = (0.0, 0.6, 0.9, 1.0)  # rising; a larger one has less bias and more noise
    disagreement: float = 3.0  # two λ disagree if their gradients differ by this many standard errors,
    tolerated_bias: float = 0.03  # plus this share of the squared gradient
    groups: tuple[int, int] = (4, 32)  # the fewest and most groups of episodes whose scatter gives the noise
    group_numbers: int = 2**22  # the most numbers in all the groups' sums
    noise_baseline: bool = True  # regress the cost of the exploration noise out of the advantages

    # The direction
    fisher_steps: int = 2**13 - 1  # a prime, so that the sampled steps do not repeat with the horizon
    fisher_risk_shares: tuple[float, ...] = (0.0, 0.9)  # a metric for each: the share of them sampled by risk
    dampings: tuple[float, ...] = tuple(10 ** (power / 2) for power in range(-8, 3))  # of a natural gradient
    lambda_damping: float = 0.01  # the damping under which λ is chosen
    selection_noise: float = 1.0  # the best of n coordinates has 1 + this·ln n times the usual noise
    # Features are float32, and their rounding must not be scaled up until it looks like a slope.
    min_spread: float = 1e-4  # of a feature, as a share of its mean
    min_eigenvalue: float = 1e-6  # of the features' correlations

    far_from_zero: float = 2.0  # a coordinate step centres an input whose mean is this many deviations out

    # The direction in all of a network's layers
    network_steps: int = 4_001  # the states on which the Fisher information is taken
    network_risk_share: float = 0.5  # the share of them that is sampled by risk
    network_iterations: int = 20  # of conjugate gradients
    network_damping: float = 0.02
    input_spread: float = 1.5  # the standard deviation of a first-layer unit's input, when it is first used

    # The observed window
    window_episodes: int = 300  # the newest, whose largest surprises set its margins,
    window_discount: float = 0.3  # at the steps whose discount is at least this,
    window_margin: float = 1.1  # times this
    # A window is narrow, so a long step's gain samples scatter beyond it, and are slow to show a gain.
    window_step_length: float = 1.1  # the longest
    window_grace_episodes: int = 500  # in place of `grace_episodes`

    # The line search
    min_length: float = 0.03  # of a step, in the Fisher norm
    trust_region: tuple[float, float] = (0.5, 3.0)  # the range of the longest step allowed
    trust_shrink: float = 0.6  # after a futile test, it becomes this share of that test's step
    trust_growth: float = 1.25  # after an update, it grows by this factor
    length_factor: float = 1.3  # between the lengths that it tries, from the last step's on
    contender_share: float = 0.25  # of the best direction's merit there, below which another is dropped
    loss_bounds: tuple[float, ...] = (1.03, 1.08, 1.15, 1.25, 1.4, 1.6, 2.0, 2.6, 3.5, 5.0, 8.0)  # B / span
    gain_exponent: float = 1.8  # above 1, since the gain that a step leaves behind is dearer to certify
    caution: float = 0.25  # standard errors taken off a forecast gain, as the search favours lucky ones
    max_ratio: float = 20.0  # the cap on an importance ratio in the forecast gain
    state_shift: bool = True  # let the forecast gain allow for the states that the candidate would visit

    # Going past the top in a coordinate step
    overshoots: tuple[float, ...] = (1.0, 1.15, 1.3, 1.45, 1.6, 1.7)  # the factors to choose from
    overshoot_targets: tuple[float, ...] = (0.5, 0.7, 0.8, 0.9)  # the shares of the gain to reach cheaply
    overshoot_steps: int = 200  # the most that are simulated
    overshoot_ridge: float = 0.005  # on the features' correlations
    overshoot_growth: float = 0.6  # the share of its growth on a parabola that the longer step must keep

    # The rehearsal
    rehearsal_steps: int = 2**14
    rehearsal_episodes: tuple[int, int] = (64, 512)  # the fewest and most
    rehearsal_risk_share: float = 0.9  # the share of them that is sampled by risk
    follow_candidate: bool = True  # let the candidate act in half of the episodes,
    min_discount: float = 0.15  # at the steps whose discount is at least this
    uneven_gain: bool = True  # put the gain into the episodes in which the two policies differ most
    rare_prizes: bool = True  # let a gain come as more of the large samples, if risky episodes pay best

    # When to test
    min_planning_episodes: int = 20  # the smallest request for planning; half as many allow a first plan
    min_planning_growth: float = 1 / 3  # a request is at least this share of the episodes in hand
    significance: float = 2.0  # the standard errors by which a slope must exceed zero
    planning_worth: float = 2.0  # plan for this many times the episodes that the plan's noise adds to a test
    lasting_noise: float = 2.0  # a factor on noise in a step of all weights, which later steps must undo
    leeway: float = 0.8  # a test begins only if it should end within this share of `max_batch_size`

    # Pacing a test
    model_error: float = 0.3  # the share by which a forecast gain may err, beyond its standard error
    min_confidence: float = 30.0  # the fewest of a test's own episodes that the forecast stakes are worth
    default_loss_bound: float = 1.5  # B / span, for a proposal that gives none
    request_share: float = 1 / 3  # ask for this share of the episodes that a test seems still to need,
    min_request_share: float = 1 / 30  # but at least this share of its forecast,
    min_request: int = 4  # and this many episodes
    patience: float = 4.0  # give up once the rest of a test looks to take this many times its forecast,
    grace_share: float = 0.25  # but not before this share of the forecast,
    grace_episodes: int = 100  # nor before this many episodes: wealth sinks until a rare sample lifts it
    in_sight: float = 0.5  # a step is in sight if its forecast is within this share of `max_batch_size`
    drought: int = 4  # stop after this many times `max_batch_size` with no update, even with one in sight
    idle_share: float = 0.5  # in a drought, skip this share of its length between plans
