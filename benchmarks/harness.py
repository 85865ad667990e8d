"""Interleaved timing, so that a machine's drift falls on all contenders alike."""

import dataclasses
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax


@dataclasses.dataclass
class Contender:
    """Something to time. `run` does the work once, and returns when it is finished."""

    run: Callable[..., object]
    compile_seconds: float | None = None
    temp_bytes: int | None = None


@dataclasses.dataclass
class Timing:
    """The seconds that one contender took in each round."""

    samples: list[float]
    compile_seconds: float | None
    temp_bytes: int | None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / 2 / self.median

    def over(self, other: "Timing") -> float:
        """This time as a multiple of `other`: the median of their ratios within each round."""
        return statistics.median(a / b for a, b in zip(self.samples, other.samples, strict=True))

    def cell(self, unit: float = 1e-3) -> str:
        """The median in multiples of `unit` seconds, with its spread."""
        return f"{self.median / unit:.1f} ±{self.spread:.0%}"


def by_update(tx: Any, params: Any, state: Any, grads: Any, **extra: Any) -> Any:
    """What `cbopt.step` does, by optax's two calls."""
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def jitted(fn: Callable[..., Any], carry: Sequence[Any], *constants: Any) -> Contender:
    """Compiles `carry = fn(*carry, *constants)`, on a copy of `carry` that it donates.

    Its `run` may be given other constants.
    """
    carry = jax.tree.map(jnp.copy, tuple(carry))
    jax.block_until_ready((carry, constants))
    start = time.perf_counter()
    compiled = jax.jit(fn, donate_argnums=range(len(carry))).lower(*carry, *constants).compile()
    seconds = time.perf_counter() - start

    def run(*others: Any) -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(*carry, *(others or constants)))

    return Contender(run, seconds, getattr(compiled.memory_analysis(), "temp_size_in_bytes", None))


def race(
    contenders: Mapping[str, Contender], rounds: int = 15, warmup: int = 2
) -> dict[str, Timing]:
    """Times each contender once in each round, starting with another one each time."""
    if rounds < 2:
        raise ValueError(f"rounds must be at least 2, to give a spread; got {rounds}.")
    timings = {name: Timing([], c.compile_seconds, c.temp_bytes) for name, c in contenders.items()}
    names = list(contenders)
    for index in range(-warmup, rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            contenders[name].run()
            if index >= 0:
                timings[name].samples.append(time.perf_counter() - start)
            # Idle OpenMP threads spin for a while, and would be charged to the next contender.
            time.sleep(0.01)
    return timings


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table, each row as soon as it is ready."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def megabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1e6:.1f}"


def machine() -> str:
    """One line on what is being measured with."""
    device = jax.devices()[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{device.device_kind}, {platform.machine()}, {cores} cores, jax {jax.__version__}"
