"""Why a layer is left out, in the words of the person who wrote the model."""

OUTPUT = "it reaches an output"
RETURNED_STATE = (
    "it reaches an output as recurrent state (if only the next call reads that, scan over time "
    "inside the function and leave the final state out of its result)"
)
RESIDUAL = "it writes to a residual stream"
BESIDE_DATA = (
    "it is added to what it was computed from, as in a residual stream or beside a frozen layer"
)
GATES_INPUT = "it gates the inputs that it was computed from, which a reset would cut off"
FROZEN_BASE = "it is an adapter's share of features that a frozen weight computes"
FOREIGN_READER = "it is read by a matrix that is not among the parameters, or by an altered one"
POOLED = "a sum over its units feeds another layer"
SHARED = (
    "many units share it, as they do a router's gate, or an attention layer's only query or "
    "key-value head"
)
SINGLE = "the whole layer is a single unit"
NO_FIT = "its units lie in the weights in a pattern that no Axis describes"
DROPPED = "it was dropped with `without` or `only`"

# Events continue "it ...".
ALTERED = "is combined with another weight or with data in a way that is not understood"
LOOKED_UP = "is looked up by index, as an embedding table is"

_EVENTS = {
    "is indexed along its units": "dynamic_slice dynamic_update_slice gather scatter scatter-add",
    "is ranked, as a router's scores are": "approx_top_k argmax argmin sort top_k",
    "is accumulated across its units": "cumlogsumexp cummax cummin cumprod cumsum",
    "is pooled across its units": "reduce_window reduce_window_max reduce_window_sum",
    "is padded along its units": "pad",
    "enters a loop of unknown length": "while",
    "is handed to Python": "debug_callback debug_print io_callback pure_callback",
    "enters a custom kernel": "custom_partitioning ffi_call pallas_call",
}
_EVENT_OF = {name: event for event, names in _EVENTS.items() for name in names.split()}


def passes_through(operation: str) -> str:
    """The event of entering an operation that cannot be followed."""
    event = _EVENT_OF.get(operation, "enters an operation that is not understood")
    return f"{event} (`{operation}`)"
