"""Adding and changing methods, growing a model, and what `adopt_state` refuses."""

import functools
import io
import pickle
import re
from typing import Any, NamedTuple

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbopt
from cbopt.adoption import releases
from tests.adoption.states import ADAM, FORMS, remedy, through_orbax, trained, used
from tests.marks import chosen
from tests.plasticity.inner_optimizers import OPTIMIZERS
from tests.plasticity.networks import KEY, eager, mlp, stepper

PARAMS, UNITS = mlp((4, 6, 3))
STATED = re.compile(r"\.(hyperparams\[|ns_coeffs|b1$)")
LOOKALIKES = ("adabelief", "acprop", "novograd", "optax.amsgrad", "optax.rmsprop, centered")


@pytest.mark.parametrize(
    "name",
    chosen(
        (name for name in OPTIMIZERS if name != "optax.lookahead"),
        *(name for name in OPTIMIZERS if name.startswith("cbopt")),
        *("optax.partition", "optax.amsgrad", "optax.lars", "optax.contrib.schedule_free_sgd"),
        rest=pytest.mark.slow,
    ),
)
def test_a_method_is_added_around_any_optimizer(name):
    """Where its fields could be another rule's, the user says that they are not."""
    inner = OPTIMIZERS[name]()
    fresh, tx = inner.init(PARAMS), cbopt.trac(inner)
    saved = jax.tree.map_with_path(
        lambda path, x, first: first if STATED.search(jax.tree_util.keystr(path)) else x,
        used(fresh),
        fresh,
    )
    options = {}
    if name.endswith(("adamax", "adamaxw", "adopt")):  # No run of theirs has made these values.
        options = {"origins": {"state/inner_state/0": "0"}}
    for form, save in FORMS.items():
        own = options
        if form == "flax" and name.endswith(LOOKALIKES):
            own = remedy("origins", "keeps no classes", tx, PARAMS, save(saved))
        state = cbopt.adopt_state(tx, PARAMS, save(saved), **own)
        chex.assert_trees_all_equal(state, tx.init(PARAMS)._replace(inner_state=saved))


@pytest.mark.parametrize("form", FORMS)
def test_plastic_is_added_inside_wrappers(form):
    def build(inner):
        guarded = optax.MultiSteps(optax.apply_if_finite(inner, 3), 2)
        return optax.chain(optax.clip(1.0), guarded.gradient_transformation(), optax.ema(0.5))

    saved, plastic = used(build(ADAM).init(PARAMS)), cbopt.plastic(ADAM, UNITS, key=KEY)
    state = cbopt.adopt_state(build(plastic), PARAMS, FORMS[form](saved))
    chex.assert_trees_all_equal(state[2], saved[2])
    chex.assert_trees_all_equal(state[1].acc_grads, saved[1].acc_grads)
    own, fresh = state[1].inner_opt_state.inner_state, plastic.init(PARAMS)
    adam = saved[1].inner_opt_state.inner_state
    expected = fresh._replace(inner_state=fresh.inner_state._replace(inner_state=adam))
    chex.assert_trees_all_equal(own, expected)


def test_each_group_of_a_partition_finds_its_own_state(tmp_path):
    schedule = optax.linear_schedule(0.1, 0.0, 10)
    labels = {path: path[0] for path in PARAMS}
    old = optax.partition(dict.fromkeys("wb", optax.adam(schedule)), labels)
    saved = used(old.init(PARAMS))
    tx = eager(old, UNITS)
    state = cbopt.adopt_state(tx, PARAMS, through_orbax(saved, tmp_path))
    chex.assert_trees_all_equal(state.inner_state, saved)


def test_a_change_of_method_keeps_ages_and_moments_and_says_what_starts_afresh(caplog):
    saved, tx = (
        used(eager(ADAM, UNITS).init(PARAMS)),
        cbopt.redo(ADAM, UNITS, key=KEY, utility="gradient"),
    )
    state = cbopt.adopt_state(tx, PARAMS, saved)
    chex.assert_trees_all_equal(state._replace(stacks=None), saved._replace(stacks=None))
    np.testing.assert_array_equal(state.groups["h0"].age, saved.groups["h0"].age)
    assert not state.groups["h0"].signals["mass"].any() and "groups/h0/signals" in caplog.text


def test_the_outer_of_two_like_methods_may_be_the_new_one():
    inner = eager(ADAM, UNITS)
    saved, tx = used(inner.init(PARAMS)), cbopt.snr(inner, UNITS, key=KEY)
    chex.assert_trees_all_equal(cbopt.adopt_state(tx, PARAMS, saved).inner_state, saved)


def test_a_rate_that_a_plateau_has_lowered_survives():
    plateau = optax.contrib.reduce_on_plateau(factor=0.1, patience=2)
    old, new = optax.chain(ADAM, plateau), optax.chain(cbopt.adam(0.01), plateau)
    saved = old.init(PARAMS)
    saved = saved[0], saved[1]._replace(scale=jnp.float32(0.01))
    updates, _ = new.update(PARAMS, cbopt.adopt_state(new, PARAMS, saved), PARAMS, value=1.0)
    np.testing.assert_allclose(updates["w0"], -1e-4 * np.sign(PARAMS["w0"]), rtol=1e-4)


@pytest.mark.parametrize(
    ("old", "lost"),
    [
        (optax.chain(ADAM, optax.contrib.reduce_on_plateau()), "1/scale"),
        (cbopt.l2_init(ADAM, strength=0.1), "anchor"),
        (optax.chain(ADAM, optax.scale_by_schedule(lambda n: 1.0)), "1/count"),
    ],
)
@pytest.mark.parametrize("form", ["live", "flax"])
def test_what_has_no_place_is_refused_by_name_until_it_is_given_up(old, lost, form):
    saved = used(old.init(PARAMS))
    drop = remedy("drop", f"would be lost.*drop=.*'{lost}'", ADAM, PARAMS, FORMS[form](saved))
    state = cbopt.adopt_state(ADAM, PARAMS, FORMS[form](saved), **drop)
    chex.assert_trees_all_equal(state[0].nu, optax.tree.get(saved, "nu"))


@pytest.mark.parametrize(
    ("params", "saved", "drop", "complaint"),
    [
        (mlp((4, 6, 2))[0], ADAM.init(PARAMS), (), "may grow, but not shrink"),
        (PARAMS, jax.tree.leaves(ADAM.init(PARAMS))[1:], (), "fit none of the forms"),
        (PARAMS, ADAM.init(PARAMS), ["0/mux"], "nothing there"),
        (PARAMS, "checkpoints/100", (), "Restore or load it"),
        (PARAMS, None, (), "no run to go on from"),
        (PARAMS, PARAMS, (), "would be lost"),
    ],
)
def test_refusals(params, saved, drop, complaint):
    with pytest.raises(ValueError, match=complaint):
        cbopt.adopt_state(ADAM, params, saved, drop=drop)


def test_a_list_that_could_be_read_in_two_ways_is_refused():
    inner = cbopt.l2_init(ADAM, strength=0.1)
    with pytest.raises(ValueError, match="fit several of the forms"):
        cbopt.adopt_state(cbopt.keep_params(inner), PARAMS, jax.tree.leaves(inner.init(PARAMS)))


class Unheard(NamedTuple):
    squares: Any


def unheard_of():
    def update(grads, state, params=None):
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, state.squares, grads)
        steps = jax.tree.map(lambda g, v: -1e-3 * g / (v**0.5 + 1e-8), grads, squares)
        return steps, Unheard(squares)

    return optax.GradientTransformation(lambda p: Unheard(optax.tree.zeros_like(p)), update)


@pytest.mark.parametrize(
    "tx",
    [
        ADAM,
        cbopt.adam(0.01, amsgrad=True),
        cbopt.rmsprop(0.01),
        cbopt.l2_init(ADAM, strength=0.1),
        unheard_of(),
    ],
)
def test_a_grown_model_steps_as_before_and_its_new_entries_no_further(tx):
    params, saved = trained(tx, {"head": jnp.ones((32, 3))})
    more = {"head": jnp.pad(params["head"], [(0, 0), (0, 2)]), "new": jnp.zeros(40)}
    grads, step = optax.tree.ones_like(more), stepper(tx)
    before, _ = step(params, saved, {"head": grads["head"][:, :3]})
    after, _ = step(more, cbopt.adopt_state(tx, more, saved), grads)
    np.testing.assert_allclose(after["head"][:, :3], before["head"], atol=1e-6)
    # Adam's first moment starts at a tenth, so the old entries' largest step is about a fair one.
    largest = jnp.abs(before["head"] - params["head"]).max()
    for steps in (after["head"][:, 3:], after["new"]):
        assert largest / 20 < -steps.max() and -steps.min() <= largest


@pytest.mark.parametrize("form", FORMS)
def test_a_wider_layer_keeps_its_old_units_records(form):
    wide, tx = mlp((4, 9, 3))[0], cbopt.l2_init(eager(ADAM, UNITS, fresh=None), strength=0.1)
    saved = used(tx.init(PARAMS))
    state = cbopt.adopt_state(tx, wide, FORMS[form](saved))
    assert state.inner_state.groups["h0"].age.tolist() == [
        *saved.inner_state.groups["h0"].age,
        0,
        0,
        0,
    ]
    np.testing.assert_array_equal(
        state.anchor["w1"], np.vstack([saved.anchor["w1"], wide["w1"][6:]])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        cbopt.adam(0.01, state_dtype=jnp.int8),
        cbopt.adafactor(0.01),
        optax.adafactor(0.01, min_dim_size_to_factor=0),
    ],
)
def test_coded_and_factored_moments_grow(tx):
    params, saved = trained(tx, jnp.ones((70, 64)), 20)
    more, step = jnp.pad(params, [(0, 10), (0, 0)], constant_values=1), stepper(tx)
    before = step(params, saved, jnp.ones_like(params))[0] - params
    after = step(more, cbopt.adopt_state(tx, more, saved), jnp.ones_like(more))[0] - more
    np.testing.assert_allclose(after[:70], before, rtol=0.05, atol=1e-5)
    assert 0 < jnp.abs(after[70:]).max() <= jnp.abs(before).max()


def test_a_history_of_whole_vectors_starts_again_when_the_model_grows():
    tx, wide = cbopt.lbfgs(), mlp((4, 9, 3))[0]
    saved = used(tx.init(PARAMS))
    expected = tx.init(wide)._replace(count=saved.count)
    chex.assert_trees_all_equal(cbopt.adopt_state(tx, wide, saved), expected)


def test_an_nnx_optimizer_goes_on(tmp_path):
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    old = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    old.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))
    tx, whole = cbopt.l2_init(cbopt.adam(0.01), strength=0.1), nnx.state(old)
    for saved in (old, old.opt_state, nnx.to_pure_dict(whole), through_orbax(whole, tmp_path)):
        new = nnx.Optimizer(model, tx, wrt=nnx.Param)
        state = cbopt.adopt_state(tx, nnx.as_pure(nnx.state(model, nnx.Param)), saved)
        nnx.update(new.opt_state, nnx.state(state))
        adam = new.opt_state.inner_state
        assert adam.count[...] == 1
        np.testing.assert_allclose(adam.mu["layers"][0]["bias"][...], 0.1)


@pytest.mark.parametrize(
    "params",
    [
        eqx.filter(eqx.nn.MLP(2, 1, 3, 1, key=KEY), eqx.is_array),
        {"value": nn.Partitioned(jnp.ones(2), ("x",)), "a.b": [jnp.ones(3)], "state": jnp.ones(1)},
    ],
)
def test_other_containers(params, tmp_path):
    saved = used(ADAM.init(params))
    for form in (through_orbax(saved, tmp_path), jax.tree.leaves(saved)):
        state = cbopt.adopt_state(cbopt.l2_init(ADAM, strength=0.1), params, form)
        chex.assert_trees_all_equal(state.inner_state, saved)


def test_it_runs_under_jit_and_vmap_and_copies():
    saved = jax.tree.map(
        lambda *x: jnp.stack(x), *(used(ADAM.init(PARAMS), seed) for seed in (0, 1))
    )

    def adopt(**options):
        one = functools.partial(cbopt.adopt_state, cbopt.adam(0.1), PARAMS, **options)
        return jax.jit(jax.vmap(one))(saved)

    with pytest.raises(ValueError, match=re.escape("origins={'state': '0'}")):
        adopt()
    states = adopt(origins={"state": "0"})
    chex.assert_trees_all_equal(states[:3], tuple(saved[0]))
    jax.tree.map(lambda x: x.delete(), cbopt.adopt_state(ADAM, PARAMS, live := ADAM.init(PARAMS)))
    assert not live[0].mu["w0"].is_deleted()


class Totals(NamedTuple):
    steps: Any
    both: Any
    inner_state: Any


class Totalling(cbopt.extend.Method):
    state_type = Totals

    def init(self, params):
        return Totals(jnp.int32(0), {"sum": jnp.float32(0), "other": jnp.float32(-1)}, None)


def test_a_row_of_layouts_serves_every_form():
    def upgrade(old, new):
        return new._replace(both=new.both | {"sum": old["a"] + old["b"].sum() + old["c"]})

    layout = releases.Layout(Totals, ("steps", "a", "b", "c", "inner_state"), upgrade)
    releases.LAYOUTS.append(layout)
    try:
        adam = used(ADAM.init(PARAMS))
        old = tuple.__new__(Totals, (np.int32(5), 1.0, np.ones(2), 4.0, adam))
        saved = pickle.loads(pickle.dumps(cbopt.load_pickle(io.BytesIO(pickle.dumps(old)))))
        for form in FORMS.values():
            state = cbopt.adopt_state(cbopt.extend.wrap(ADAM, Totalling()), PARAMS, form(saved))
            chex.assert_trees_all_equal(state, Totals(5, {"sum": 7, "other": -1}, adam))
    finally:
        releases.LAYOUTS.remove(layout)
