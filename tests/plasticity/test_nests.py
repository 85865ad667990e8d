"""Methods nest in any order, and every anchor, age and moment follows every rewrite."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests import contract
from tests.marks import few
from tests.plasticity.nests import Nest
from tests.plasticity.networks import KEY, ROUTES, eager, mlp, noise_like, resets, stepper, train

PARAMS, UNITS = mlp((4, 8, 6, 3))
START = PARAMS | {"w2": jnp.full((6, 3), 0.25)}
FRESH = noise_like(PARAMS, np.random.default_rng(1), 0.3)
HIDDEN = {name: jnp.ones((1, size)).at[0, 2].set(0) for name, size in (("h0", 8), ("h1", 6))}
BY_ACTIVATION = {"key": KEY, "fresh": FRESH, "utility": "activation", "utility_decay": 0.0}


def only(path):
    return {other: other == path for other in PARAMS}


WRAPPERS = {
    "continual_backprop": lambda tx: eager(tx, UNITS, replacement_rate=1 / 8, **BY_ACTIVATION),
    "redo": lambda tx: cbopt.redo(tx, UNITS, threshold=0.6, replace_every=3, **BY_ACTIVATION),
    "l2_init": lambda tx: cbopt.l2_init(tx, strength=0.5),
    "shrink_and_perturb": lambda tx: cbopt.shrink_and_perturb(
        tx, key=KEY, shrink=0.9, noise_std=0.0, every=2
    ),
    "clip_weights": lambda tx: cbopt.clip_weights(tx, kappa=1.0, fan_in=dict.fromkeys(PARAMS, 4)),
    "normalize_and_project": lambda tx: cbopt.normalize_and_project(tx, mask=only("w1")),
    "selective_reinit": lambda tx: cbopt.selective_reinit(
        tx, key=KEY, threshold=0.3, every=4, mask=only("w2"), robust=False
    ),
    "reset_layers": lambda tx: cbopt.reset_layers(tx, "?0", key=KEY, every=5, fresh=FRESH),
}


def nest(names, optimizer):
    for name in reversed(names):
        optimizer = WRAPPERS[name](optimizer)
    return optimizer


@pytest.mark.parametrize("seed", few(range(14)))
def test_random_nests_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    names = rng.permutation(list(WRAPPERS))[: rng.integers(2, 7) if seed else None].tolist()
    tx = nest(names, (cbopt.adam, optax.adam)[rng.integers(2)](0.01))
    step, params = stepper(tx, list(ROUTES)[seed % 2]), PARAMS
    state, expected = tx.init(START), Nest(names, START, PARAMS, FRESH, 0.01)
    for _ in range(16):
        grads = noise_like(PARAMS, rng)
        hidden = {name: rng.uniform(size=h.shape).astype("f4") for name, h in HIDDEN.items()}
        params, state = step(params, state, grads, activations=hidden)
        expected.step(grads, list(hidden.values()))
        wanted = {"mu": expected.adam.m, "nu": expected.adam.v}
        wanted |= {"anchor": expected.anchor} if "l2_init" in names else {}
        found = {name: optax.tree.get(state, name) for name in wanted}
        chex.assert_trees_all_close((params, found), (expected.w, wanted), atol=5e-6, rtol=1e-4)
        if {"continual_backprop", "redo"} & {*names}:
            for layer, group in enumerate(cbopt.report(state).values()):
                np.testing.assert_array_equal(group.age, expected.age[layer])
                np.testing.assert_array_equal(group.reset, expected.age[layer] == 0)
                assert group.replacements == expected.replacements[layer]


@pytest.mark.slow
def test_methods_with_different_units_share_the_activations_and_the_report():
    inner = cbopt.redo(optax.sgd(0.1), {"h1": UNITS["h1"]}, key=KEY, replace_every=1)
    tx = eager(inner, {"h0": UNITS["h0"]}, replacement_rate=1 / 8, maturity_steps=1)
    params, state = stepper(tx)(PARAMS, tx.init(PARAMS), PARAMS, activations=HIDDEN)
    assert {n: np.flatnonzero(m).tolist() for n, m in resets(state).items()} == {
        "h0": [2],
        "h1": [2],
    }
    target = cbopt.repeat_reset(FRESH, params, state, UNITS)
    assert not target["w1"][2].any() and not target["w2"][2].any() and target["w2"][3].all()


def test_repeat_reset_copies_the_layers_that_were_reset():
    tx = cbopt.reset_layers(optax.sgd(0.1), "?2", key=KEY, every=2)
    step, run = stepper(tx), (PARAMS, tx.init(PARAMS))
    for copied in ((), ("w2", "b2"), ()):
        run = step(*run, PARAMS)
        expected = FRESH | {path: run[0][path] for path in copied}
        chex.assert_trees_all_equal(cbopt.repeat_reset(FRESH, *run, None), expected)


CLIP = optax.clip_by_global_norm(0.1)


@pytest.mark.parametrize("route", few(ROUTES))
@pytest.mark.parametrize(
    "members",
    [
        (CLIP, cbopt.adamw(0.01)),
        (optax.scale_by_adam(), optax.ema(0.5), cbopt.l2_init(optax.sgd(0.1), strength=0.5)),
        (cbopt.l2_init(cbopt.adam(0.01), strength=0.5), optax.scale(0.5)),
        (CLIP, eager(cbopt.adam(0.01), UNITS)),
    ],
)
@pytest.mark.slow
def test_chain_has_the_state_and_result_of_optax(members, route):
    ours, theirs = (
        contract.train(
            contract.stepper(tx, {"activations": HIDDEN}, ROUTES[route]), PARAMS, tx.init(PARAMS), 4
        )
        for tx in (cbopt.chain(*members), optax.chain(*members))
    )
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


def test_chain_keeps_the_tuned_route():
    tx, params = cbopt.chain(CLIP, cbopt.adamw(0.01)), jnp.ones(1 << 15)
    program = jax.make_jaxpr(lambda: cbopt.step(tx, params, tx.init(params), params))()
    assert ("cbopt_step" in str(program)) == cbopt.cpu_kernels()


@pytest.mark.parametrize("route", few(ROUTES))
@pytest.mark.slow
def test_members_around_a_reset_act_as_if_they_were_its_inner_optimizer(route):
    front, middle, back = optax.scale_by_adam(), optax.scale(-0.01), optax.ema(0.5)
    chained = train(cbopt.chain(front, eager(middle, UNITS), back), PARAMS, 12, route=route)
    inside = train(eager(optax.chain(front, middle, back), UNITS), PARAMS, 12, route=route)
    chex.assert_trees_all_close(chained[::2], inside[::2], atol=1e-6)
    assert chained[2]["h0"].any()


CBP = eager(optax.sgd(0.1), UNITS)
HIDDEN_CBP = optax.chain(CLIP, CBP)


def test_two_members_that_change_weights_are_refused_at_construction():
    with pytest.raises(ValueError, match=r"Members 0 and 1 .* Nest them"):
        cbopt.chain(CBP, WRAPPERS["clip_weights"](optax.identity()))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (WRAPPERS["l2_init"](HIDDEN_CBP), "l2_init must follow the resets.*cbopt.chain"),
        (WRAPPERS["redo"](optax.MultiSteps(CBP, 2)), "redo must follow the resets"),
        (cbopt.chain(optax.scale_by_adam(), HIDDEN_CBP), "first members must follow"),
        (cbopt.chain(HIDDEN_CBP, optax.scale(0.5)), "would rescale those changes"),
        (cbopt.trac(HIDDEN_CBP), "would rescale those changes"),
    ],
)
def test_a_reset_that_the_nest_must_see_and_cannot_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(tx.init, PARAMS)


@pytest.mark.parametrize(
    "tx",
    [
        WRAPPERS["l2_init"](cbopt.chain(CLIP, CBP)),
        cbopt.accumulate(WRAPPERS["l2_init"](CBP), 2),
        eager(optax.chain(CLIP, WRAPPERS["l2_init"](optax.sgd(0.1))), UNITS),
        optax.chain(CLIP, cbopt.chain(CBP, optax.scale(0.5))),
    ],
    ids=["cbopt.chain", "around both", "swapped", "moved outside"],
)
def test_what_those_refusals_advise_is_accepted(tx):
    def stepped():
        return cbopt.step(tx, PARAMS, tx.init(PARAMS), PARAMS, activations=HIDDEN)[0]

    chex.assert_trees_all_equal_shapes(jax.eval_shape(stepped), PARAMS)


@pytest.mark.parametrize("name", few(["selective_reinit", "clip_weights"]))
@pytest.mark.slow
def test_a_hidden_method_that_concerns_no_other_gets_its_activations(name):
    hidden = train(WRAPPERS[name](HIDDEN_CBP), START, 6)
    seen = train(WRAPPERS[name](cbopt.chain(CLIP, CBP)), START, 6)
    chex.assert_trees_all_close(hidden, seen, atol=1e-6)
    assert hidden[2]["h0"].any()


def test_a_hidden_anchor_follows():
    pulled = WRAPPERS["l2_init"](optax.sgd(0.1))
    tx = eager(optax.apply_if_finite(pulled, 1), UNITS, replacement_rate=1 / 6, maturity_steps=1)
    params, state = stepper(tx)(PARAMS, tx.init(PARAMS), PARAMS, activations=HIDDEN)
    anchor = optax.tree.get(state, "anchor")
    np.testing.assert_array_equal(anchor["w0"], PARAMS["w0"].at[:, 2].set(params["w0"][:, 2]))


COPY_KEEPERS = {
    "schedule_free": optax.contrib.schedule_free_adamw(0.01),
    "madgrad": optax.contrib.madgrad(0.01),
    "cocob": optax.contrib.cocob(),
    "mechanic": optax.contrib.mechanize(optax.adam(0.01), weight_decay=0.0),
    "sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), sync_period=3),
}


@pytest.mark.parametrize("name", few(COPY_KEEPERS))
@pytest.mark.parametrize("route", few(ROUTES))
@pytest.mark.slow
def test_a_copy_of_the_weights_does_not_undo_a_move(name, route):
    """On a linear loss, the halving at step 4 shifts all later weights by the same amount."""
    inner = COPY_KEEPERS[name]
    tx = cbopt.shrink_and_perturb(inner, key=KEY, shrink=0.5, noise_std=0.0, every=4)
    step, plain_step = stepper(tx, route), stepper(inner, route)
    ours, plain = (PARAMS, tx.init(PARAMS)), (PARAMS, inner.init(PARAMS))
    for count in range(1, 8):
        ours, plain = step(*ours, FRESH), plain_step(*plain, FRESH)
        if count == 4:
            shift = optax.tree.scale(-0.5, plain[0])
    chex.assert_trees_all_close(ours[0], optax.tree.add(plain[0], shift), atol=2e-5)
