"""The long problems: does `plastic` cure what a tuned learning rate and weight decay do not?

    python -m benchmarks.long_runs --images DATA --languages build/languages

Finished runs are kept in --out, so the same command resumes. After changing a method, delete
its files there.
"""

import argparse
from pathlib import Path

import jax

from benchmarks import verdicts
from benchmarks.long import report
from benchmarks.long.plans import PLANS
from benchmarks.long.studies import Study
from cbopt.comparison.errors import InputError
from cbopt.suite import catalogue


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=Path, help="Fashion-MNIST's folder")
    parser.add_argument("--languages", type=Path, help="a folder with a .txt file for each")
    parser.add_argument("--out", type=Path, default=Path("cbopt-results/long"))
    parser.add_argument("--problems", nargs="+", choices=PLANS, default=list(PLANS), metavar="P")
    args = parser.parse_args(argv)

    def study(name):
        kind = catalogue.LONG[name].data
        loaded = catalogue.load(name, kind and getattr(args, kind), {}, lambda _: f"--{kind}")
        return Study(loaded, PLANS[name], args.out)

    try:
        studies = {name: study(name) for name in args.problems}
    except InputError as error:
        parser.error(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    probed = {}
    for name, each in studies.items():
        report.tables(each)
        probed[name] = each.probed()
        jax.clear_caches()
    verdicts.count(probed, ways=("with earlier",))
    report.plot(args.out / "long.png", list(studies.values()))
    if "long-images" in studies:
        report.front_page(args.out / "front.png", studies["long-images"])


if __name__ == "__main__":
    main()
