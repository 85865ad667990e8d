def worst_layers(layers): ...


WAYS = {}
