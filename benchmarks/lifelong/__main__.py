"""`lifelong` against rivals that are tuned for each problem.

    python -m benchmarks.lifelong --images /usr/share/datasets/fashion-mnist [PART ...]

Finished runs are kept in --out, so the same command resumes. After changing an optimizer, delete
its folder there.
"""

import argparse
import functools
from pathlib import Path

import jax

from benchmarks import harness
from benchmarks.lifelong import tables
from benchmarks.lifelong.study import Study
from cbopt.comparison.errors import InputError
from cbopt.suite import catalogue


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(tables.PARTS))
    parser.add_argument("--images", type=Path, help="Fashion-MNIST's folder")
    parser.add_argument("--streams", type=Path, default=Path("build/streams"))
    parser.add_argument("--languages", type=Path, default=Path("build/languages"))
    parser.add_argument("--out", type=Path, default=Path("cbopt-results/lifelong"))
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(tables.PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(tables.PARTS)}")
    options = {"table": "streams", "speeches": "streams", "images": "images"}
    options["languages"] = "languages"

    @functools.lru_cache(4)
    def load(name, **settings):
        option = options.get(catalogue.ENTRIES[name].data)
        return catalogue.load(
            name, option and getattr(args, option), settings, lambda _: f"--{option}"
        )

    def study(name, seeds, start=0.0, **settings):
        return Study(load(name, **settings), args.out, seeds, start)

    for part in args.parts or tables.PARTS:
        try:
            rows = tables.PARTS[part](study)
            harness.table(tables.PARTS[part].__doc__, next(rows), rows)
        except InputError as error:
            parser.error(str(error))
        jax.clear_caches()  # Hundreds of compiled programs would fill the memory.


if __name__ == "__main__":
    main()
