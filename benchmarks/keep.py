"""What each method keeps of earlier tasks: the tables of docs/keeping.md, and a picture.

    python -m benchmarks.keep --data /usr/share/datasets/fashion-mnist

Each finished part is kept in --out, so the same command resumes. After a change, delete its file.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import optax

import cbopt
import cbopt.suite
from benchmarks.keeping import contenders, picture, streams
from benchmarks.keeping.contenders import MEMORY, averaged, untold
from cbopt.comparison.seeds import mean_and_error
from cbopt.comparison.tables import markdown
from cbopt.suite import catalogue
from cbopt.suite.training import score

FIRST_SEED = 1000  # The defaults were chosen on seeds from 100.


def seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def cell(values, sign="", digits=1):
    mean, error = mean_and_error(values)
    return f"{mean:{sign}.{digits}f} ± {error:.{digits}f}"


def aims(folder):
    data, adam = streams.Images(folder, 100), optax.adam(1e-3)
    transformations = {
        "Adam": adam,
        "with task=": cbopt.consolidate(adam),
        "without": untold(cbopt.consolidate(adam)),
        "path, with task=": cbopt.consolidate(adam, importance="path"),
    }
    stream = data.permutations(8, 1000)
    return cbopt.compare(transformations, **stream, extra=streams.task_of, seeds=seeds(4)).table()


def control(name, folder):
    given = {"data": folder if "images" in str(catalogue.ENTRIES[name].data) else None}
    given |= {"seeds": 3, "first_seed": FIRST_SEED}
    plain, held = (
        cbopt.suite.run(name, method, **given)
        for method in (None, lambda inner, units, key: cbopt.consolidate(inner))
    )
    row = [name]
    for measure in ("metric", "held_out"):
        if measure not in plain:
            row += ["", ""]
            continue
        before, after = score(plain[measure]), score(held[measure])
        row += [f"{before.mean():#.3g}", cell(after - before, "+", 2)]
    return row


def points(data, stream):
    """For each contender, each seed's online and final held-out accuracy."""
    single = contenders.single(data, stream["every"])
    combined = {
        "replay": single["Adam"],
        "replay + plastic": single["plastic"],
        "replay + consolidate": single["consolidate"],
        "average": averaged(single["Adam"]),
        "average + plastic": averaged(single["plastic"]),
        "average + consolidate": averaged(single["consolidate"]),
        "average + replay + plastic": averaged(single["plastic"]),
    }
    result = cbopt.compare(
        single | combined,
        **stream,
        extra=streams.task_of,
        seeds=seeds(3),
        units=data.units,
        replay={name: MEMORY for name in combined if "replay" in name},
    )
    return result.to_dict()["summary"]


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = ("aims", "controls", "picture")
    parser.add_argument("--data", type=Path, required=True, help="images, as for cbopt demo")
    parser.add_argument("--out", type=Path, default=Path("cbopt-results/keeping"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)

    def kept(name, compute, *arguments):
        if not (path := args.out / f"{name}.json").exists():
            path.write_text(json.dumps(compute(*arguments)))
        return json.loads(path.read_text())

    if "aims" in args.parts:
        print(kept("aims", aims, args.data), end="\n\n")
    if "controls" in args.parts:
        rows = [kept(name, control, name, args.data) for name in catalogue.CONTROLS]
        print(markdown([["Problem", "Plain, online", "Gain", "Plain, held out", "Gain"], *rows]))
    if "picture" in args.parts:
        data = streams.Images(args.data, 64)
        panels = {
            "Eight permutations": kept("permutations", points, data, data.permutations(8, 250)),
            "Four seasons, twice": kept("seasons", points, data, data.seasons(2, 250)),
            "Five pairs of classes": kept("classes", points, data, data.classes(250)),
        }
        picture.plot(args.out / "keeping.png", panels)
        rows = [["", *(f"{title}: {x}" for title in panels for x in ("online", "kept"))]]
        for name in panels["Eight permutations"]:
            each = (own[name][x] for own in panels.values() for x in ("online", "held_out"))
            rows.append([name, *(cell(np.array(values, float)) for values in each)])
        print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
