"""`find_units`."""

from collections.abc import Callable
from typing import Any

from cbopt._core.paths import PyTree
from cbopt.units.finding.report import list_reasons
from cbopt.units.finding.result import FoundUnits
from cbopt.units.finding.survey import survey
from cbopt.units.finding.wiring import Wiring


def find_units(fn: Callable[..., Any], params: PyTree, /, *args: Any, **kwargs: Any) -> FoundUnits:
    """Finds the units of a model that are safe to replace, from the operations that it performs.

    A group is safe if all that it computes leaves through its outgoing weights. Inputs, outputs,
    residual streams, tied weights and whatever passes through an operation that is not understood
    are left out, each with its reason. Print the result to see both.

    What `fn` returns is an output, even inside an object that is no pytree, and so is what it
    stores in an argument or an NNX variable. A batch norm's running averages are not: they are told
    by their form. A recurrent cell must run for more than one step, or the weights that read its
    state stay hidden. `shard_map` is seen through if it splits only the data.

    Grouped-query attention gives two groups: the query heads, and each key-value head with its
    queries. Gathered experts have their own neurons if both layers are looked up by the same array
    of choices; otherwise a unit is one neuron of every expert. A grouped convolution's unit is the
    same channel of every group. Features that a frozen base computes or reads beside an adapter are
    left out, as are adapters that are merged into a convolution or for a whole stack at once.

    Args:
        fn: the model or the loss, called as `fn(params, *args, **kwargs)`. It is traced, not run,
            and must reach every use of the parameters that matters: all heads, for example.
        params: the tree that the optimizer will get, an Equinox model, or an NNX model, whose
            `nnx.Param`s count.
        *args: example inputs. Here and in `params`, a `jax.ShapeDtypeStruct` will do for
            an array.
        **kwargs: likewise, by keyword.

    Returns:
        A mapping from names to `Units`. A group's name is the first path, in alphabetical order,
        of its incoming weights, with `_` for any dot, and `@start` if its span starts after 0.
        Where a group lies within one of the same name, it also has `@` and its kind.

    Raises:
        ValueError: if there is no safe group.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp
        >>> params = {"w1": jnp.ones((3, 8)), "b1": jnp.zeros(8), "w2": jnp.ones((8, 2))}
        >>> def model(p, x):
        ...     return jax.nn.relu(x @ p["w1"] + p["b1"]) @ p["w2"]
        >>> cbopt.find_units(model, params, jnp.ones((5, 3)))
        group  kind    size  exact  role      tensor  axis
        w1     neuron  8     yes    incoming  w1      1
                                    attached  b1      0
                                    outgoing  w2      0
        <BLANKLINE>
        1 group, 8 units: 8 neurons
        covered: 100% of the 8 hidden features outside residual streams
        <BLANKLINE>
        left out, because it reaches an output:
          w2
    """
    found, wiring, _ = survey("find_units", fn, params, args, kwargs)
    if not found:
        raise ValueError(_nothing_found(wiring, dict(found.left_out)))
    return found


def _nothing_found(wiring: Wiring, left_out: dict[str, str]) -> str:
    if not wiring.shapes:
        return (
            "find_units found no units, because its second argument holds no array of floats "
            "(for NNX, no nnx.Param). Call it as find_units(fn, params, *inputs)."
        )
    if list(wiring.shapes) == [""]:
        return (
            "find_units found no units in its second argument, which is a single array. For a "
            "model that holds its parameters, call find_units(lambda m, x: m(x), model, x)."
        )
    if not left_out:
        return (
            "find_units found no units, because the function uses none of its first argument in a "
            "matrix product or a convolution. Check that it takes the parameters from there, and "
            "not from a closure."
        )
    return (
        f"find_units found no units that are safe to replace.\n\n{list_reasons(left_out)}\n\n"
        "Find the units on a version of the function without these obstacles, or declare them by "
        "hand with cbopt.Units. It should return only the model's prediction, without hidden "
        "features or penalties, and take batch statistics apart from the parameters."
    )
