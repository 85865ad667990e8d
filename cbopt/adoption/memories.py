"""Carries a reservoir over to one of another capacity."""

from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.meshes import replicated
from cbopt._core.paths import leaves_by_path
from cbopt.adoption import arrays
from cbopt.adoption.parts import as_array, children
from cbopt.plasticity.reset import noise
from cbopt.replay import Reservoir


def adopted(empty: Reservoir, saved: Any) -> Reservoir:
    """Each example seen so far stays as likely to be in a slot as each that is still to come.

    So a smaller memory keeps a random part. A larger one repeats what was kept, in as many slots
    as it would have filled by now. Left blank, those would give the past too small a share.
    """
    examples, seen, seed = _leaves(saved, empty)
    places, structure = jax.tree.flatten(empty.examples)
    before, after = len(examples[0]), len(places[0])
    if before != after:
        seed, own = noise.split(seed, 2)
        filled = jnp.where(seen[0] > 0, before, jnp.minimum(seen[1], before)).astype(jnp.int32)
        shuffled = jax.random.permutation(noise.as_key(own), before)
        order = shuffled[jnp.argsort(shuffled >= filled, stable=True)]
        slots = order[jnp.arange(after, dtype=jnp.int32) % jnp.maximum(filled, 1)]
        examples = [jnp.take(replicated(jnp.asarray(x)), slots, 0) for x in examples]
    return jax.tree.map(
        arrays.placed, Reservoir(jax.tree.unflatten(structure, examples), seen, seed), empty
    )


def _leaves(saved: Any, empty: Reservoir) -> tuple[list[Any], Any, Any]:
    """The saved examples in the order of `empty`'s, the count, and the seed."""
    places = leaves_by_path(empty.examples)
    if isinstance(saved, list) and len(saved) == len(places) + 2:
        saved = Reservoir(dict(zip(places, saved[:-2], strict=True)), *saved[-2:])
    fields = children(saved) if isinstance(saved, Reservoir | dict) else {}
    if fields.keys() != set(Reservoir._fields):
        raise ValueError(
            f"To fill a reservoir, saved must be one too, with the fields {Reservoir._fields}; got "
            f"a {type(saved).__name__}."
        )
    found = {path: as_array(x) for path, x in leaves_by_path(fields["examples"]).items()}
    old, new = ({p: (x.shape[1:], str(x.dtype)) for p, x in y.items()} for y in (found, places))
    if old != new:
        raise ValueError(
            f"The saved examples are {old}, and the new memory's {new}. Only the capacity may "
            "change, so make the new memory from a batch like the saved ones."
        )
    examples = [found[path] for path in places]
    return examples, jnp.asarray(fields["seen"]), jnp.asarray(fields["seed"])
