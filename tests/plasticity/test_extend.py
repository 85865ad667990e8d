"""A third party's method gets all that the built-in ones get."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import cbopt
from cbopt.extend import Adjustment, Edit, Method, with_edits, wrap
from cbopt.plasticity.writers import Sleeper
from tests.plasticity.networks import KEY, ROUTES, loss, mlp, stepper

PARAMS, UNITS = mlp((4, 8, 3))
X = jnp.linspace(-1, 1, 16).reshape(4, 4)
SGD = optax.sgd(0.1)


class State(NamedTuple):
    phase: jax.Array
    inner_state: optax.OptState


class Rare(Method):
    state_type = State

    def init(self, params):
        return State(jnp.zeros((), jnp.int32), None)

    def propose(self, step, state):
        phase, due = step.tick(state.phase, 10_000)
        return Edit(halved, when=due), state._replace(phase=phase)


def halved(weights):
    return optax.tree.scale(0.5, weights)


def always(edit, inner=SGD, **options):
    return with_edits(inner, lambda params: (), lambda step, state: (edit, state), **options)


def stepped(tx):
    return cbopt.step(tx, PARAMS, tx.init(PARAMS), PARAMS)[0]


@pytest.mark.parametrize("route", ROUTES)
def test_two_functions_make_a_method_whose_edits_the_moments_follow(route):
    def propose(step, counts):
        edit = Edit(
            halved,
            when=counts["steps"] == 1,
            afresh=lambda weights: {"": weights[""] > 2},
            then=lambda counts: counts | {"edits": counts["edits"] + 1},
        )
        return edit, counts | {"steps": counts["steps"] + 1}

    def init(params):
        return {"steps": jnp.int32(0), "edits": jnp.int32(0)}

    tx, params = with_edits(optax.sgd(1.0, 0.5), init, propose, resets=True), jnp.array([3.0, 9.0])
    step, run = stepper(tx, route), (params, tx.init(params))
    for _ in range(3):
        run = step(*run, jnp.ones(2))
    assert run[0].tolist() == [3 - 1 - 1.5 - 1.75, (9 - 1 - 1.5) / 2 - 1]
    assert run[1].own == {"steps": 3, "edits": 1}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: always({"b0": 0.0}), "must return a cbopt.extend.Edit or None"),
        (lambda: always(Edit({"c0": 0.0})), "'c0' is not among them.*b0"),
        (lambda: always(Edit(halved, when=jnp.ones(2, bool))), "one flag"),
        (lambda: always(Edit(halved, afresh=True)), "resets=True"),
        (lambda: always(Edit(halved, afresh={"b0": True}), resets=True), "the same tensors"),
        (lambda: wrap(SGD, type("Old", (Rare,), {"weights": None})()), "Rename it to `propose`"),
    ],
)
def test_bad_edits(build, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: stepped(build()))


def test_check_makes_it_act():
    cbopt.check(wrap(SGD, Rare()), None, loss, PARAMS, X)
    with pytest.raises(ValueError, match="does not arrive intact"):
        cbopt.check(optax.chain(wrap(SGD, Rare()), optax.scale(0.5)), None, loss, PARAMS, X)


def test_check_gives_it_the_activations_that_it_asks_for():
    seen = []

    class Reading(Rare):
        keywords = ("activations",)

        def gradient(self, step, state):
            seen.append(list(step.extra["activations"]))
            return {}, state

    inner = cbopt.continual_backprop(SGD, UNITS, key=KEY, utility="gradient")
    cbopt.check(wrap(inner, Reading()), UNITS, loss, PARAMS, X)
    assert seen[0] == ["h0"]


@pytest.mark.slow
def test_check_tries_soft_resets_as_they_are():
    """Their moments stay, so they cannot overshoot as a hard reset's zeros would."""
    tx = cbopt.continual_backprop(optax.adam(1e-3), UNITS, key=KEY, soft=4.0, moments="zero")
    cbopt.check(tx, UNITS, loss, PARAMS, X)
    with pytest.raises(ValueError, match=r"'h0': the reset .* does not arrive intact"):
        cbopt.check(optax.chain(tx, optax.scale(0.5)), UNITS, loss, PARAMS, X)


def test_init_refuses_an_optimizer_that_cannot_follow_what_it_changes():
    class Resetting(Rare):
        resets = "entries"

    class Keeping(Resetting):
        def changes(self, params):
            return params.keys(), "keep"

    flat = optax.flatten(optax.adam(0.1))
    with pytest.raises(ValueError, match="cannot be matched to the entries"):
        wrap(flat, Resetting()).init(PARAMS)
    chex.assert_trees_all_equal(wrap(flat, Keeping()).init(PARAMS).inner_state, flat.init(PARAMS))


def test_resets_must_be_declared():
    class Silent(Rare):
        def propose(self, step, state):
            return Edit({"b0": 0.0}, afresh=True), state

    class Declared(Silent):
        resets = "entries"

    class Vague(Silent):
        resets = True

    assert not stepped(wrap(SGD, Declared()))["b0"].any()
    with pytest.raises(ValueError, match='set resets = "units"'):
        stepped(wrap(wrap(SGD, Declared()), Silent()))
    with pytest.raises(ValueError, match=r"resets.*entries"):
        wrap(SGD, Vague())


def test_there_are_no_new_weights_before_the_optimizer_has_run():
    class Early(Rare):
        def gradient(self, step, state):
            return step.weights, state

    tx = wrap(SGD, Early())
    with pytest.raises(ValueError, match=r"no new weights.*step\.old"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)


def test_it_may_adjust_gradients():
    class Pull(Rare):
        def gradient(self, step, state):
            return {"w": Adjustment(0.5, 2.0, jnp.ones(1))}, state

    tx, params = wrap(cbopt.sgd(0.25), Pull()), {"w": jnp.array([3.0])}
    new, _ = cbopt.step(tx, params, tx.init(params), {"w": jnp.array([8.0])})
    assert new["w"].tolist() == [3 - 0.25 * (0.5 * 8 + 2 * (3 - 1))]


def test_it_may_take_the_blocks_of_shard_map():
    class Centre(Rare):
        def propose(self, step, state):
            total = step.shards["w"].whole_sum(step.weight("w"), ())
            return Edit({"w": step.weight("w") - total / step.shapes["w"].size}), state

    class OnBlocks(Centre):
        takes_blocks = True

    def stepped(tx):
        def step(block):
            params, grads, specs = {"w": block}, {"w": 0 * block}, {"w": jax.P("model")}
            return cbopt.step(tx, params, tx.init(params), grads, param_specs=specs)[0]["w"]

        return jax.vmap(step, axis_name="model")(jnp.array([[1.0, 2.0], [3.0, 6.0]]))

    assert stepped(wrap(SGD, OnBlocks())).ravel().tolist() == [-2, -1, 0, 3]
    with pytest.raises(ValueError, match="needs whole tensors"):
        stepped(wrap(SGD, Centre()))


def test_methods_that_sleep_share_one_conditional():
    class Sleepy(Rare, Sleeper):
        def gradient(self, step, state):
            return {}, state._replace(phase=step.tick(state.phase, 2)[0])

        def wakes(self, step, state):
            return state.phase == 0

        def prepare(self, step, state):
            return self.wakes(step, state), state

        def propose(self, step, state):
            return Edit(halved, when=self.wakes(step, state)), state

    tx = wrap(wrap(SGD, Sleepy()), Sleepy())
    run = jnp.array([8.0]), tx.init(jnp.zeros(1))

    def step(params, state):
        return cbopt.step(tx, params, state, jnp.zeros(1))

    assert [x.primitive.name for x in jax.make_jaxpr(step)(*run).eqns].count("cond") == 1
    assert [step(*run)[0].item(), step(*step(*run))[0].item()] == [8, 2]


def test_a_method_keeps_state_by_path_and_its_key_stays_out_of_the_summary():
    def init(weights):
        return {"key": jax.random.key(0), "sums": optax.tree.zeros_like(weights), "count": 0}

    def propose(step, state):
        return None, state | {"sums": optax.tree.add(state["sums"], step.grads), "count": 1}

    tx, params = cbopt.extend.with_edits(optax.sgd(1.0), init, propose), {"a": {"w": jnp.ones(2)}}
    _, state = cbopt.step(tx, params, tx.init(params), params)
    assert state.own["sums"]["a/w"].tolist() == [1, 1]
    assert cbopt.diagnostics.summary(state=state) == {"with_edits/count": 1}
