"""Tunes every method on each problem of the suite, then compares them on new seeds.

    python -m benchmarks.compare_methods --data /usr/share/datasets/fashion-mnist

Finished runs are kept in --out, so the same command resumes. After changing a method, delete
its files there.
"""

import argparse
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks.comparison import report
from benchmarks.comparison.contenders import CONTENDERS
from benchmarks.comparison.tuning import evaluate
from cbopt.suite import PROBLEMS, catalogue
from cbopt.suite.errors import InputError


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="images, as for cbopt demo")
    parser.add_argument("--out", type=Path, default=Path("cbopt-results/comparison"))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS, metavar="P")
    args = parser.parse_args(argv)

    def load(name):
        data = args.data if catalogue.SUITE[name].data == "small images" else None
        return catalogue.load(name, data, {}, "--{}".format)

    try:
        problems = [load(name) for name in dict.fromkeys(args.problems)]
    except InputError as error:
        parser.error(str(error))
    columns = []
    with tqdm(total=len(problems) * len(CONTENDERS), unit="method", smoothing=0.05) as bar:
        for loaded in problems:
            outcomes = {}
            for name, contender in CONTENDERS.items():
                bar.set_description(f"{loaded.settings['problem']}, {name}")
                outcomes[name] = evaluate(loaded, contender, args.out)
                bar.update()
            columns.append(report.Column(loaded, outcomes))
            jax.clear_caches()  # Hundreds of compiled programs would fill the memory.
    tables, text, picture = report.tables(columns), args.out / "tables.md", args.out / "suite.png"
    text.write_text(tables + "\n", encoding="utf-8")
    report.plot(picture, columns)
    print(f"{tables}\n\nWrote {text} and {picture}")


if __name__ == "__main__":
    main()
