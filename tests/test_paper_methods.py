"""The paper's meta-optimizers, through the public ``learn``."""

import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from paper_tasks import COLLECTORS, TIGHT_PLANT, WIDE_PLANT, Untouched

from safepg_gym import SafeAdaptivePG

BOUNDS = ["chebyshev", "hoeffding", "bernstein"]
PENALTY = 1600 * (4 / math.sqrt(2 * math.pi) + 4.5)  # c on LQG1D-v0
both_updates = pytest.mark.parametrize("update", ["coordinate", "gradient"])


def make(method, env=None, options=None, delta=0.95, **keywords):
    env = gym.make("LQG1D-v0") if env is None else env
    return SafeAdaptivePG(
        env, meta_optimizer=method, meta_optimizer_kwargs=options, delta=delta, seed=0, **keywords
    )


def thetas(model):
    return np.array([np.zeros_like(model.theta), *(record.theta for record in model.history)])


def true_gains(model, env):
    return np.diff([env.unwrapped.true_return(theta, model.std) for theta in thetas(model)])


def promises(model):
    return np.array([record.guaranteed_gain for record in model.history])


class Enough(Exception):
    pass


def learn_updates(model, count):
    def stop_at_count(record):
        if len(model.history) == count:
            raise Enough

    with pytest.raises(Enough):
        model.learn(on_update=stop_at_count)
    return model


def test_the_exact_setting_keeps_every_promise_and_stops_at_the_optimum():
    # A small gamma allows long steps: the whole run takes a few hundred.
    env = gym.make("LQG1D-v0", gamma=0.5, max_episode_steps=20)
    model = make("exact", env).learn()
    assert np.all(true_gains(model, env) >= promises(model))
    assert promises(model).min() > 0
    assert abs(env.unwrapped.true_gradient(model.theta).item()) < 0.01
    assert model.num_episodes == 0
    assert "negligible" in model.stop_reason


def test_the_first_exact_step_is_the_papers():
    (record,) = learn_updates(make("exact"), 1).history
    slope = gym.make("LQG1D-v0").unwrapped.true_gradient(0.0)
    assert record.step_size == pytest.approx(1 / (2 * PENALTY))
    assert record.theta.item() == pytest.approx(slope / (2 * PENALTY))
    assert record.guaranteed_gain == pytest.approx(slope**2 / (4 * PENALTY))


@both_updates
def test_exact_steps_keep_their_promise_in_several_dimensions(update):
    env = gym.make("LQG-v0", **WIDE_PLANT | {"state_bounds": 50, "action_bounds": 12})
    with pytest.MonkeyPatch.context() as patch:
        # Bounds wide enough for a known return make every promise tiny.
        patch.setattr("safepg_gym.meta.paper._NEGLIGIBLE_GAIN", 0)
        model = learn_updates(make("exact", env, update=update, policy_kwargs={"std": 1}), 20)
    assert np.all(true_gains(model, env) >= promises(model))
    assert promises(model).min() > 0
    moved = np.count_nonzero(np.diff(thetas(model), axis=0), axis=(1, 2))
    assert set(moved) == {1 if update == "coordinate" else 4}


@pytest.mark.parametrize("method", BOUNDS)
def test_no_step_while_the_radius_exceeds_the_gradient(method):
    # The true slope is under 10, and these radii are above 40.
    model = make(method, options={"batch_size": 100}, delta=0.1).learn(total_episodes=5_000)
    assert (model.history, model.theta.item()) == ([], 0)
    assert "no update" in model.stop_reason


def test_a_run_at_the_optimum_stops_by_itself_without_a_step():
    model = make("chebyshev", options={"max_batch_size": 50_000}, policy_kwargs={"theta": [[-0.65]]}).learn()
    assert (model.history, model.theta.item()) == ([], -0.65)
    assert "50,000" in model.stop_reason


@pytest.mark.parametrize(
    ("method", "estimator", "root"),
    [
        ("chebyshev", "reinforce", math.sqrt(98768.3 / 0.95)),
        ("chebyshev", "gpomdp", math.sqrt(21408.4 / 0.95)),
        ("hoeffding", "gpomdp", 1280 * math.sqrt(math.log(2 / 0.95) / 2)),
    ],
)
def test_steps_and_batches_follow_the_papers_formulas(method, estimator, root):
    model = learn_updates(make(method, options={"estimator": estimator}), 4)
    history, changes = model.history, np.diff(thetas(model).ravel())
    slopes = [abs(change) / record.step_size for change, record in zip(changes, history, strict=True)]
    for record, slope in zip(history, slopes, strict=True):
        radius = root / math.sqrt(record.batch_size)
        assert record.error_radius == pytest.approx(radius, rel=1e-5)
        assert record.step_size == pytest.approx(
            ((slope - radius) / (slope + radius)) ** 2 / (2 * PENALTY), 1e-4
        )
    for slope, following in zip(slopes[:-1], history[1:], strict=True):
        best = (13 + 3 * math.sqrt(17)) * (root / slope) ** 2 / 2
        assert following.batch_size == pytest.approx(best, abs=2)


def test_batches_stay_within_their_limits():
    def batch_sizes(**options):
        return {record.batch_size for record in learn_updates(make("chebyshev", options=options), 5).history}

    # Left alone, they would be near 3,000.
    assert batch_sizes(min_batch_size=5_000) == {5_000}
    assert max(batch_sizes(max_batch_size=1_000)) == 1_000
    assert batch_sizes(batch_size=2_000) == {2_000}


@pytest.mark.parametrize("method", ["chebyshev", "bernstein"])
def test_estimated_steps_gain_what_they_promise(method):
    env = gym.make("LQG1D-v0")
    model = learn_updates(make(method, env, delta=0.05), 10)
    assert np.all(true_gains(model, env) >= promises(model))


@pytest.mark.parametrize("plant", [None, TIGHT_PLANT], ids=["scalar", "two by two"])
def test_results_do_not_depend_on_the_thread_count(plant):
    def run(n_jobs):
        env = plant and gym.make("LQG-v0", **plant)
        model = make("bernstein", env, {"min_batch_size": 100_000}, n_jobs=n_jobs)
        return thetas(model.learn(total_episodes=400_000))

    alone = run(1)
    assert len(alone) > 2
    np.testing.assert_array_equal(alone, run(2))
    np.testing.assert_array_equal(alone, run(5))


@both_updates
@pytest.mark.parametrize("collector", COLLECTORS)
def test_every_collector_climbs_the_true_gradient_in_several_dimensions(collector, update):
    env, n_jobs = COLLECTORS[collector](WIDE_PLANT)
    options = {"empirical_range": True, "batch_size": 2_000}
    model = make("bernstein", env, options, update=update, n_jobs=n_jobs, policy_kwargs={"std": 1})
    changes = np.diff(thetas(model.learn(total_episodes=4_100)), axis=0)
    truth = gym.make("LQG-v0", **WIDE_PLANT).unwrapped.true_gradient(np.zeros((2, 2)))
    assert len(changes) == 2
    assert np.all(np.sum(changes * truth, axis=(1, 2)) >= promises(model))
    if update == "coordinate":
        assert [np.flatnonzero(change).tolist() for change in changes] == [[abs(truth).argmax()]] * 2


def test_each_weight_gets_its_share_of_delta_and_its_own_actions_constants():
    env = gym.make("LQG-v0", **TIGHT_PLANT)
    model = make("hoeffding", env, {"batch_size": 400_000}, policy_kwargs={"std": [1.0, 0.8]})
    (record,) = learn_updates(model, 1).history
    span, (width, std) = 8.5, [(2, 1.0), (4, 0.8)][record.coordinate // 2]
    sample_range = 2 * width**2 * span / (0.5 * std**2)
    radius = sample_range * math.sqrt(math.log(2 * 4 / 0.95) / (2 * 400_000))
    penalty = span * 4 / (0.5 * std) ** 2 * (width / (math.sqrt(2 * math.pi) * std) + 0.5)
    slope = abs(record.theta).max() / record.step_size
    assert record.error_radius == pytest.approx(radius)
    assert record.guaranteed_gain == pytest.approx(
        (slope - radius) ** 4 / (4 * penalty * (slope + radius) ** 2)
    )


@pytest.mark.parametrize(
    ("method", "options", "proved", "level"),
    [
        ("exact", {}, True, 0.0),
        ("chebyshev", {"estimator": "reinforce"}, True, 0.1),
        ("chebyshev", {"estimator": "gpomdp"}, True, 0.1 * 30905.9 / 21408.4),
        ("hoeffding", {}, False, 0.1),
        ("hoeffding", {"empirical_range": True}, False, 0.1),
        ("bernstein", {}, False, 0.1),
        ("bernstein", {"empirical_range": True}, False, 0.1),
    ],
)
def test_guarantee_says_what_is_proved_and_at_what_level(method, options, proved, level):
    guarantee = make(method, options=options, delta=0.1).guarantee
    assert (guarantee.scope, guarantee.proved) == ("update", proved)
    assert guarantee.delta == pytest.approx(level, rel=1e-5)
    assert str(replace(guarantee, updates=1)).startswith("Proved" if proved else "Approximate")


@pytest.mark.parametrize("method", ["fixed", "chebyshev"])
def test_nothing_is_promised_by_fixed_steps_or_a_level_above_one(method):
    guarantee = make(method, delta=0.95).guarantee
    assert (guarantee.scope, guarantee.proved) == (None, False)
    assert "No guarantee" in str(guarantee)


def test_an_observed_range_proves_nothing():
    guarantee = make("chebyshev", options={"estimator": "reinforce"}, reward_range="observed").guarantee
    assert not guarantee.proved
    assert "taken from the data" in str(guarantee)


def test_at_one_step_the_papers_variance_needs_no_caveat():
    guarantee = make("chebyshev", delta=0.1, horizon=1).guarantee
    assert (guarantee.delta, guarantee.caveats) == (0.1, ())


def test_a_fixed_batch_size_changes_on_load(tmp_path):
    learn_updates(make("chebyshev", options={"batch_size": 2_000}), 1).save(tmp_path / "model")
    model = SafeAdaptivePG.load(
        tmp_path / "model", gym.make("LQG1D-v0"), meta_optimizer_kwargs={"batch_size": 900}
    )
    assert learn_updates(model, 2).history[-1].batch_size == 900


def test_a_baseline_does_not_outlive_its_estimator():
    def first_change(model):
        model.meta_optimizer_kwargs = {"batch_size": 20_000, "estimator": "reinforce"}
        model.policy.assign(model.policy.view()._replace(theta=np.zeros((1, 1))))
        return model.learn(total_episodes=20_000).theta.item()

    # Both make one call first, so that they meet the same episodes; only one has learnt a baseline.
    used, fresh = (make("chebyshev", options={"batch_size": 20_000}).learn(steps) for steps in (400_000, 0))
    assert first_change(used) == first_change(fresh) != 0


@pytest.mark.parametrize("method", [*BOUNDS, "exact"])
@pytest.mark.parametrize(
    ("plant", "keywords", "cause"),
    [
        ({}, {"gamma": 1.0}, "gamma below 1"),
        ({"state_bounds": np.inf}, {"reward_range": (-9, 0)}, "bounded features"),
        ({}, {"return_range": (-40, 0)}, "range of a single reward"),
        ({}, {"update": "natural"}, "natural"),
        ({}, {"policy_kwargs": {"learn_std": True}}, "learn_std"),
    ],
)
def test_refusals_name_their_cause(method, plant, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        make(method, gym.make("LQG1D-v0", **plant), **keywords)


@pytest.mark.parametrize("method", BOUNDS)
def test_discrete_actions_are_refused(method):
    with pytest.raises(ValueError, match="continuous actions"):
        make(method, gym.make("FrozenLake-v1"))


def test_the_exact_setting_needs_a_true_gradient_and_a_known_range():
    with pytest.raises(ValueError, match="true_gradient"):
        make("exact", gym.make("Pendulum-v1"))
    with pytest.raises(ValueError, match="sees no rewards"):
        make("exact", reward_range="observed")


def test_chebyshev_has_no_range_to_take_from_the_data():
    with pytest.raises(ValueError, match="empirical_range"):
        make("chebyshev", options={"empirical_range": True})


def test_a_feature_beyond_its_stated_bound_stops_the_run():
    policy = {"features": lambda states: 3 * states, "feature_bound": 2}
    model = make("bernstein", Untouched(gym.make("LQG1D-v0")), policy_kwargs=policy)
    with pytest.raises(ValueError, match="exceeds the bound 2"):
        model.learn(total_episodes=200)
    assert model.history == []
