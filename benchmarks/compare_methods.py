"""Tunes every method on each problem that changes, then compares them on new seeds.

On the other problems it looks for harm by `plastic`.

    python -m benchmarks.compare_methods --data /usr/share/datasets/fashion-mnist

Finished runs are kept in --out, so the same command resumes. After changing a method, delete
its files there.
"""

import argparse
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks.comparison import harm, report
from benchmarks.comparison.contenders import CONTENDERS
from benchmarks.comparison.tuning import evaluate
from cbopt.comparison.errors import InputError
from cbopt.suite import PROBLEMS, catalogue


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="images, as for cbopt demo")
    parser.add_argument("--streams", type=Path, help="adds raw tables, from `make streams`")
    parser.add_argument("--out", type=Path, default=Path("cbopt-results/comparison"))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS, metavar="P")
    args = parser.parse_args(argv)

    def load(name):
        data = args.data if catalogue.SUITE[name].data == "images" else None
        return catalogue.load(name, data, {}, "--{}".format)

    try:
        problems = [load(name) for name in dict.fromkeys(args.problems)]
        tables = harm.RAW_TABLES if args.streams else ()
        problems += [catalogue.load(name, args.streams, harm.RAW, "--{}".format) for name in tables]
    except InputError as error:
        parser.error(str(error))
    changing = [x for x in problems if x.settings["problem"] in catalogue.CHANGING]
    others = [x for x in problems if x.settings["problem"] not in catalogue.CHANGING]
    columns, rows = [], [harm.HEADER]
    with tqdm(total=len(changing) * len(CONTENDERS) + len(others), smoothing=0.05) as bar:
        for loaded in changing:
            outcomes = {}
            for name, contender in CONTENDERS.items():
                bar.set_description(f"{loaded.settings['problem']}, {name}")
                outcomes[name] = evaluate(loaded, contender, args.out)
                bar.update()
            columns.append(report.Column(loaded, outcomes))
            jax.clear_caches()  # Hundreds of compiled programs would fill the memory.
        for loaded in others:
            bar.set_description(loaded.settings["problem"])
            rows.append(harm.row(loaded, args.out))
            bar.update()
    text = report.tables(columns, rows)
    (args.out / "tables.md").write_text(text + "\n", encoding="utf-8")
    if columns:
        report.plot(args.out / "suite.png", columns)
    print(f"{text}\n\nWrote {args.out}")


if __name__ == "__main__":
    main()
