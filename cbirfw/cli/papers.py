"""Rerun the experiments of Hsiao et al. 2010 and Tian et al. 2000, and print the tables as Markdown."""

from argparse import ArgumentParser, Namespace

from cbirfw.cli.output import show_progress


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("classes", help="a data set of labelled images")
    add("boxes", help="a data set of boxes")
    add("--queries", metavar="N", type=int, default=200, help="the size of each sample (default: 200)")
    add("--seed", type=int, default=0)


def run(options: Namespace) -> None:
    from cbirfw.evaluation.papers import reproduce_papers

    with show_progress() as progress:
        tables = reproduce_papers(options.classes, options.boxes, options.queries, options.seed, progress)
    print(tables)
