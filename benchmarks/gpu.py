"""Checks and timings on an accelerator, in one table: make gpu

It needs JAX, optax, Flax and Equinox, and fills torch's column if torch is installed. The exit
status is 1 if anything fails, and the table is written all the same.
"""

import argparse
import contextlib
import functools
import pathlib
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import cbopt
from benchmarks.harness import Contender, by_update, jitted, machine, race, table
from benchmarks.optimizers import RATE, torch_step
from tests import contract
from tests.plasticity.methods import METHODS, acting

KEY, FAILED = jax.random.key(0), "FAILED"
HEADER = ["", "Contract", "`check`", "`step` ms", "`update` ms", "`step` over optax's"]
HEADER += ["`step` over torch's fused AdamW", "Training step over plain AdamW's"]


class Size(NamedTuple):
    width: int
    layers: int
    batch: int


FULL, TINY = Size(2048, 15, 8192), Size(32, 1, 8)  # 503M parameters, and 8,000


class Case(NamedTuple):
    """`build` takes the model. `peer` is optax's, and gets float32 parameters."""

    build: Callable[[Any], Any]
    dtype: Any = jnp.float32
    peer: Any = optax.adamw(RATE)


ADAMW = cbopt.adamw(RATE)
CASES = {
    "adamw": Case(lambda _: ADAMW),
    "adamw, int8 state": Case(lambda _: cbopt.adamw(RATE, state_dtype=jnp.int8)),
    "adamw, bfloat16 state": Case(lambda _: cbopt.adamw(RATE, state_dtype=jnp.bfloat16)),
    "adamw, all in bfloat16": Case(
        lambda _: cbopt.adamw(RATE, state_dtype=jnp.bfloat16), jnp.bfloat16
    ),
    "muon": Case(
        lambda model: cbopt.muon(RATE, matrices=model.matrices), peer=optax.contrib.muon(RATE)
    ),
    "lifelong": Case(lambda model: cbopt.lifelong(matrices=model.matrices)),
    "continual_backprop": Case(lambda model: cbopt.continual_backprop(ADAMW, model.units, key=KEY)),
    "plastic": Case(lambda model: cbopt.plastic(ADAMW, model.units, key=KEY)),
}


def outputs(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """Of a transformer's feed-forward blocks, and an output layer."""
    x = x.astype(params["head"].dtype)
    for i in range(len(params) // 3):
        hidden = jax.nn.relu(x @ params[f"{i}/up/kernel"] + params[f"{i}/up/bias"])
        x += hidden @ params[f"{i}/down/kernel"]
    return x @ params["head"]


def loss(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(outputs(params, x).astype(jnp.float32) - 1))


class Model:
    def __init__(self, size: Size) -> None:
        width, layers, batch = size
        shapes = {"head": (width, 8)}
        for i in range(layers):
            shapes[f"{i}/up/kernel"], shapes[f"{i}/up/bias"] = (width, 4 * width), (4 * width,)
            shapes[f"{i}/down/kernel"] = (4 * width, width)
        self.params = {
            path: jax.random.normal(jax.random.fold_in(KEY, index), shape) / (2 * shape[0]) ** 0.5
            for index, (path, shape) in enumerate(sorted(shapes.items()))
        }
        self.batch = jax.random.normal(KEY, (batch, width))
        self.units = cbopt.find_units(loss, self.params, self.batch)
        self.matrices = cbopt.find_matrices(outputs, self.params, self.batch)
        self.observed = jax.grad(cbopt.observe(loss, self.units), has_aux=True)
        self.grads, self.activations = jax.jit(self.observed)(self.params, self.batch)


def keep_contract(name: str, check: Callable[..., None], model: Model) -> None:
    # A method is set to act within the contract's few steps.
    tx = acting(name, ADAMW, model.units) if name in METHODS else CASES[name].build(model)
    with jax.default_matmul_precision("highest"):
        check(tx, model.params, activations=model.activations)


def pass_check(name: str, model: Model) -> str:
    if name not in METHODS:
        return ""
    cbopt.check(CASES[name].build(model), model.units, loss, model.params, model.batch)
    return "passed"


class Timer:
    """Times one contender at a time, since a card may have no room for two."""

    def __init__(self, model: Model, rounds: int) -> None:
        self.model, self.rounds = model, rounds
        self.peer = functools.cache(lambda tx: self.alone(by_update, tx, jnp.float32))
        self.plain_training = functools.cache(lambda: self.training("adamw"))
        self.torch = self._torch()

    def cells(self, name: str) -> list[str]:
        build, dtype, peer = CASES[name]
        tx, is_trained = build(self.model), name in (*METHODS, "lifelong")
        step, update = (self.alone(route, tx, dtype) for route in (cbopt.step, by_update))
        return [
            *(f"{1e3 * step:.2f}", f"{1e3 * update:.2f}", f"{step / self.peer(peer):.2f}"),
            f"{step / self.torch:.2f}" if self.torch else "",
            f"{self.training(name) / self.plain_training():.2f}" if is_trained else "",
        ]

    def alone(self, route: Callable[..., Any], tx: Any, dtype: Any) -> float:
        def step(params: Any, state: Any, grads: Any, activations: Any) -> Any:
            extended = optax.with_extra_args_support(tx)
            return route(extended, params, state, grads, activations=activations)

        params, grads = optax.tree.cast((self.model.params, self.model.grads), dtype)
        carry = params, jax.jit(tx.init)(params)
        return self._seconds(jitted(step, carry, grads, self.model.activations))

    def training(self, name: str) -> float:
        model, tx = self.model, CASES[name].build(self.model)

        def step(params: Any, state: Any, batch: jax.Array) -> Any:
            if name != "continual_backprop":
                return cbopt.step(tx, params, state, jax.grad(loss)(params, batch))
            grads, activations = model.observed(params, batch)
            return cbopt.step(tx, params, state, grads, activations=activations)

        carry = model.params, jax.jit(tx.init)(model.params)
        return self._seconds(jitted(step, carry, model.batch))

    def _seconds(self, contender: Contender) -> float:
        """The mean, so that a method's rare work counts."""
        (timing,) = race({"": contender}, self.rounds).values()
        return sum(timing.samples) / self.rounds

    def _torch(self) -> float | None:
        contender = torch_step("AdamW", {"fused": True}, self.model.params, self.model.grads)
        if contender is None:
            return None
        seconds = self._seconds(contender)
        del contender
        sys.modules["torch"].cuda.empty_cache()
        return seconds


def race_to_loss(steps: int) -> None:
    from benchmarks.lifelong import speed  # It needs the suite's packages, and the rest does not.

    speed.to_adamws_loss(steps)


def attempt(name: str, task: Callable[[], Any], otherwise: Any = FAILED) -> Any:
    """A run on a borrowed machine should show all that is wrong, not just the first thing."""
    try:
        return task()
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return otherwise


def contract_cells(names: list[str], model: Model, is_tiny: bool, deadline: float) -> list[str]:
    """The rows take turns, each from another check on, so that a short run still tries them all."""
    checks, outcomes = contract.CHECKS, {name: [] for name in names}
    for turn in range(1 if is_tiny else len(checks)):
        for name in names:
            if turn and time.monotonic() > deadline:
                break
            check = checks[(turn + list(CASES).index(name)) % len(checks)]
            task = functools.partial(keep_contract, name, check, model)
            outcomes[name].append(attempt(f"{name}, {check.__name__}", task))
    return [
        FAILED if FAILED in done else f"{len(done)} of {len(checks)} run, and passed"
        for done in outcomes.values()
    ]


def rows(names: list[str], is_tiny: bool, deadline: float) -> list[list[str]]:
    small, others = Model(TINY), []
    timer = Timer(small, rounds=2) if is_tiny else Timer(Model(FULL), rounds=32)
    for name in names:
        print(f"{name} ...", file=sys.stderr)
        checked = attempt(name, functools.partial(pass_check, name, small))
        others.append([checked, *attempt(name, functools.partial(timer.cells, name), [FAILED] * 5)])
    print("The contract ...", file=sys.stderr)
    kept = contract_cells(names, small, is_tiny, deadline)
    return [[name, cell, *rest] for name, cell, rest in zip(names, kept, others, strict=True)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--tiny", action="store_true", help="a small model, and one contract check for each row"
    )
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument(
        "--minutes", type=float, default=7, help="after which each row's contract checks stop"
    )
    parser.add_argument("--out", type=pathlib.Path, default="cbopt-results/gpu.md")
    args = parser.parse_args(argv)
    if jax.default_backend() == "cpu" and not args.tiny:
        parser.error("JAX finds no accelerator. To try this on a CPU, run make gpu ARGS=--tiny.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    found = rows(args.only, args.tiny, time.monotonic() + 60 * args.minutes)
    with args.out.open("w") as file, contextlib.redirect_stdout(file):
        table(f"{machine()}, {TINY if args.tiny else FULL}", HEADER, found)
        if "lifelong" in args.only:
            timed = functools.partial(race_to_loss, 20 if args.tiny else 2000)
            found.append([attempt("The race to AdamW's loss", timed)])
    print(args.out.read_text())
    sys.exit(any(FAILED in row for row in found))


if __name__ == "__main__":
    main()
