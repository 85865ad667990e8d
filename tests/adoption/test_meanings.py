"""A value goes only where it means the same, and what the new transformation states wins."""

import difflib
import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.adoption.states import ADAM, FORMS, remedy, trained, used
from tests.marks import few
from tests.plasticity.networks import eager, mlp

PARAMS = {"body": jnp.ones(8), "head": jnp.ones(8)}
LABELS = {"body": "body", "head": "head"}
FROZEN = optax.set_to_zero()
MOMENTUM = optax.sgd(0.01, 0.9)
ADAMAX = optax.adamax(0.01)
named_forms = pytest.mark.parametrize("form", ["live", "flax"])


def groups(body, head):
    return optax.partition({"body": body, "head": head}, LABELS)


@functools.cache
def after_steps(tx, scale=1e-3):
    return trained(tx, PARAMS, 20, scale)[1]


def first_step(tx, state):
    return jax.jit(tx.update)(PARAMS, state, PARAMS)[0]


@named_forms
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (MOMENTUM, optax.rmsprop(0.01, momentum=0.9)),
        (MOMENTUM, optax.lars(0.01)),
        (MOMENTUM, optax.contrib.dpsgd(0.01, 1.0, 0.0, key=0, momentum=0.9)),
        (optax.lars(0.01), cbopt.sgd(0.01, 0.9)),
        (optax.signum(0.01), optax.adafactor(0.01, momentum=0.9)),
    ],
)
def test_momentum_in_other_units_is_refused(old, new, form):
    saved = FORMS[form](used(old.init(PARAMS)))
    drop = remedy("drop", "another point of the pipeline", new, PARAMS, saved)
    state = cbopt.adopt_state(new, PARAMS, saved, **drop)
    momentum = optax.tree.get(state, "trace") or optax.tree.get(state, "ema")
    chex.assert_trees_all_equal(momentum, optax.tree.zeros_like(PARAMS))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (ADAMAX, ADAM, "fit more than one"),
        (ADAMAX, cbopt.adam(0.01), "fit more than one"),
        (ADAM, ADAMAX, "holds Adam's moments, and tx needs Adamax's"),
        (optax.contrib.adopt(0.01), ADAM, "holds ADOPT's moments, and tx needs Adam's"),
        (ADAM, optax.contrib.adopt(0.01), "tx needs ADOPT's"),
        (optax.yogi(0.01), ADAM, "mostly Yogi's initial value"),
    ],
)
def test_rules_that_share_adams_class_are_told_apart(old, new, complaint):
    for saved in (after_steps(old), FORMS["flax"](after_steps(old))):
        drop = remedy("drop", complaint, new, PARAMS, saved)
        chex.assert_trees_all_equal(cbopt.adopt_state(new, PARAMS, saved, **drop), new.init(PARAMS))


def test_adamax_goes_on_once_the_user_says_that_it_is_the_same():
    origins = remedy("origins", "fit more than one", ADAMAX, PARAMS, saved := after_steps(ADAMAX))
    chex.assert_trees_all_equal(cbopt.adopt_state(ADAMAX, PARAMS, saved, **origins), saved)


@pytest.mark.slow
def test_adamax_is_seen_inside_methods_and_micro_batches():
    params, units = mlp((4, 6, 3))
    tx = optax.MultiSteps(eager(ADAMAX, units), 4)
    with pytest.raises(ValueError, match="tx needs Adamax's"):
        cbopt.adopt_state(tx, params, used(ADAM.init(params)))


def test_a_transformation_that_cannot_be_tried_is_not_taken_for_adam_in_silence(caplog):
    averaged = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "data"))
    tx, saved = optax.chain(averaged, ADAM), after_steps(ADAM)
    chex.assert_trees_all_equal(cbopt.adopt_state(tx, PARAMS, saved)[1], saved)
    assert "could not try tx out" in caplog.text
    caplog.clear()
    cbopt.adopt_state(tx, PARAMS, saved, origins={"state/1/0": "0"})
    assert not caplog.text


@pytest.mark.parametrize("way", [1, -1])
def test_amsgrads_maximum_starts_again_in_the_other_package(way, caplog):
    old, new = (optax.amsgrad(0.01), cbopt.adam(0.01, amsgrad=True))[::way]
    state = cbopt.adopt_state(new, PARAMS, saved := after_steps(old))
    chex.assert_trees_all_equal(optax.tree.get(state, "nu_max"), optax.tree.get(saved, "nu"))
    assert "nu_max" in caplog.text


def test_rmsprop_goes_on_in_the_other_package():
    old, new = optax.rmsprop(0.01, 0.99, eps_in_sqrt=False), cbopt.rmsprop(0.01)
    for form in (FORMS["live"], FORMS["flax"]):
        state = cbopt.adopt_state(new, PARAMS, form(saved := after_steps(old)))
        chex.assert_trees_all_close(first_step(new, state), first_step(old, saved), rtol=1e-5)


def test_a_checkpoint_of_muon_is_not_one_of_rmsprop():
    params, tx = mlp((4, 6, 3))[0], cbopt.rmsprop(0.01, momentum=0.9, centered=True)
    with pytest.raises(ValueError, match="no second moment for 'w0'"):
        cbopt.adopt_state(tx, params, FORMS["flax"](used(cbopt.muon(0.01).init(params))))


@named_forms
@pytest.mark.parametrize("rate", [optax.cosine_decay_schedule(1e-3, 10), 0.5])
def test_an_injected_rate_is_the_new_one(rate, form, caplog):
    saved = after_steps(optax.inject_hyperparams(cbopt.sgd)(rate))
    for tx in (optax.inject_hyperparams(cbopt.sgd)(0.25), cbopt.sgd(0.25)):
        step = first_step(tx, cbopt.adopt_state(tx, PARAMS, FORMS[form](saved)))
        np.testing.assert_array_equal(step["head"], -0.25)
    assert ("hyperparams/learning_rate" in caplog.text) != callable(rate)


@pytest.mark.parametrize("form", FORMS)
def test_keep_params_keeps_those_that_are_passed(form):
    tx = cbopt.keep_params(optax.add_decayed_weights(0.5))
    state = cbopt.adopt_state(tx, PARAMS, FORMS[form](tx.init(optax.tree.scale(7, PARAMS))))
    np.testing.assert_array_equal(tx.update(optax.tree.zeros_like(PARAMS), state)[0]["head"], 0.5)


SCHEDULE = optax.linear_schedule(1.0, 0.0, 25)  # It is 0.2 after 20 steps.


@pytest.mark.parametrize("make", few([cbopt.adam, cbopt.lion, cbopt.adagrad, cbopt.rmsprop], 2))
def test_a_new_group_goes_on_with_its_schedule(make):
    saved, tx = after_steps(groups(FROZEN, make(SCHEDULE))), groups(make(SCHEDULE), make(SCHEDULE))
    state = cbopt.adopt_state(tx, PARAMS, saved)
    at_the_rate = groups(make(0.2), make(0.2))
    chex.assert_trees_all_close(first_step(tx, state), first_step(at_the_rate, state), rtol=1e-5)


def test_a_new_group_without_a_schedule_is_a_fresh_optimizer():
    tx = groups(cbopt.adam(0.1), ADAM)
    state = cbopt.adopt_state(tx, PARAMS, after_steps(groups(FROZEN, ADAM)))
    chex.assert_trees_all_equal(state.inner_states["body"], tx.init(PARAMS).inner_states["body"])


def test_a_new_group_with_no_moments_to_start_from_needs_a_clock_of_its_own():
    head = cbopt.sgd(SCHEDULE, 0.9)
    saved = after_steps(groups(FROZEN, head))
    with pytest.raises(ValueError, match=r"optax.inject_hyperparams\(cbopt.adam\)"):
        cbopt.adopt_state(groups(cbopt.adam(SCHEDULE), head), PARAMS, saved)
    tx = groups(optax.inject_hyperparams(cbopt.adam)(SCHEDULE), head)
    step = first_step(tx, cbopt.adopt_state(tx, PARAMS, saved))
    np.testing.assert_allclose(step["body"], -0.2, rtol=1e-4)


@named_forms
def test_a_new_member_takes_no_other_members_momentum(form):
    tx, saved = optax.chain(optax.trace(0.5), MOMENTUM), used(MOMENTUM.init(PARAMS))
    origins = remedy("origins", "which goes on from which", tx, PARAMS, FORMS[form](saved))
    state = cbopt.adopt_state(tx, PARAMS, FORMS[form](saved), **origins)
    chex.assert_trees_all_equal(state, (tx.init(PARAMS)[0], saved))

    both = used(tx.init(PARAMS))
    drop = remedy("drop", "which goes on from which", MOMENTUM, PARAMS, FORMS[form](both))
    state = cbopt.adopt_state(MOMENTUM, PARAMS, FORMS[form](both), **drop)
    chex.assert_trees_all_equal(state, both[1])


@named_forms
def test_a_member_is_found_by_its_units_where_those_tell(form):
    members = cbopt.adam(0.01), optax.ema(0.5)
    saved = used(optax.chain(*members).init(PARAMS))
    tx = optax.chain(optax.ema(0.5), *members, optax.clip(1.0))
    state = cbopt.adopt_state(tx, PARAMS, FORMS[form](saved))
    chex.assert_trees_all_equal(state[:3], (tx.init(PARAMS)[0], *saved))


@named_forms
@pytest.mark.parametrize(
    "split", [groups(ADAM, ADAM), cbopt.by_path({"body": cbopt.adam(0.01), "head": ADAM})]
)
def test_one_adam_becomes_two_and_one_again(split, form):
    saved = after_steps(ADAM)
    two = cbopt.adopt_state(split, PARAMS, FORMS[form](saved))
    chex.assert_trees_all_close(first_step(split, two), first_step(ADAM, saved), rtol=1e-4)
    chex.assert_trees_all_equal(cbopt.adopt_state(ADAM, PARAMS, FORMS[form](two)), saved)


def test_moments_of_different_ages_are_not_joined():
    saved = cbopt.adopt_state(groups(ADAM, ADAM), PARAMS, after_steps(groups(ADAM, FROZEN)))
    drop = remedy("drop", "would become one, but they differ", ADAM, PARAMS, saved)
    state = cbopt.adopt_state(ADAM, PARAMS, saved, **drop)[0]
    assert state.count == 20 and state.nu["head"].all()


def test_what_is_measured_over_all_tensors_is_not_split():
    prodigy = optax.contrib.prodigy()
    with pytest.raises(ValueError, match="would be lost"):
        cbopt.adopt_state(groups(prodigy, prodigy), PARAMS, used(prodigy.init(PARAMS)))


@pytest.mark.parametrize("form", ["live", "flax"])
@pytest.mark.parametrize("sgd", [cbopt.sgd, optax.sgd])
def test_sgd_gains_momentum(sgd, form):
    tx = cbopt.sgd(SCHEDULE, 0.9)
    state = cbopt.adopt_state(tx, PARAMS, FORMS[form](after_steps(sgd(SCHEDULE))))
    np.testing.assert_allclose(first_step(tx, state)["head"], -0.2, rtol=1e-6)


def test_a_wrapper_that_learns_the_step_size_is_added_only_on_request():
    tx, saved = optax.contrib.mechanize(MOMENTUM), used(MOMENTUM.init(PARAMS))
    origins = remedy("origins", "by the whole run", tx, PARAMS, saved)
    state = cbopt.adopt_state(tx, PARAMS, saved, **origins)
    chex.assert_trees_all_equal(state, tx.init(PARAMS)._replace(base_optimizer_state=saved))


def test_the_report_accounts_for_every_array():
    saved = used(cbopt.l2_init(ADAM, strength=0.1).init(PARAMS))
    tx, reports = optax.chain(cbopt.adam(0.1, amsgrad=True), optax.ema(0.5)), []
    cbopt.adopt_state(tx, PARAMS, saved, drop=["anchor"], report=reports.append)
    assert reports[0]._asdict() == {
        "carried": ("0/count", "0/mu/body", "0/mu/head", "0/nu/body", "0/nu/head"),
        "converted": ("0/nu_max/body", "0/nu_max/head"),
        "afresh": ("1/count", "1/ema/body", "1/ema/head"),
        "dropped": ("anchor/body", "anchor/head"),
    }


def test_a_refusal_searches_the_paths_once():
    params = {f"block_{i}": {"kernel": np.ones(2, "f4")} for i in range(50)}
    search = mock.patch.object(difflib, "get_close_matches", wraps=difflib.get_close_matches)
    with search as searched, pytest.raises(ValueError, match="nearest paths are 'block_0/kernel'"):
        cbopt.adopt_state(ADAM, params, ADAM.init({"params": params}))
    searched.assert_called_once()
