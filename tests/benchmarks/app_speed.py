"""Time a mark, and "Refine" until the new thumbnails are drawn, in Chromium, on two collections.

python tests/benchmarks/app_speed.py SMALL_DIRECTORY LARGE_DIRECTORY [--method smart | --stand-in]

A directory that lacks the method is indexed first. The target: on 100,000 images, refining takes at most
1.5 times as long as on 1,000.
--stand-in is `smart` with random features in place of its networks' (see stand_ins.py).
Thumbnails are kept with the index, so a second run is a little faster than the first.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[2]))

from cbirfw import Index
from tests.app.browser import LAPTOP, Tab, cbirfw_app, chromium, find_chromium
from tests.benchmarks import stand_ins

ROUNDS = 3
MARKS = {0: ".yes", 1: ".yes", 2: ".yes", 10: ".no", 15: ".no"}
# Timed inside the page, so that Playwright's own polling does not count.
TIMING_SCRIPT = """async (button, selector) => {
  const images = () => [...document.querySelectorAll(`${selector} img`)];
  const frame = () => new Promise(requestAnimationFrame);
  const [before, start] = [images()[0], performance.now()];
  button.click();
  while (images()[0] === before || !images().every((image) => image.src && image.complete)) {
    if (performance.now() - start > 60000) throw new Error("nothing changed");
    await frame();
  }
  await frame();
  return (performance.now() - start) / 1000;
}"""


def time_search(tab, query):
    """Return the seconds of each mark and of each refinement in one search."""
    tab.search_by(query)
    mark_times, refine_times = [], []
    for _ in range(ROUNDS):
        for number, button_selector in MARKS.items():
            mark_times.append(
                tab.results.nth(number).locator(button_selector).evaluate(TIMING_SCRIPT, ".tray")
            )
        refine_times.append(tab.button("Refine").evaluate(TIMING_SCRIPT, ".grid"))
    tab.click("Browse")
    return mark_times, refine_times


def benchmark_directory(browser, directory, method, search_count):
    index = Index.open(directory) if Index.exists(directory) else Index.build(directory)
    if not index.has_method(method):
        index.add(method)
    with (
        cbirfw_app(directory, "--plugin", stand_ins.__file__) as port,
        browser.new_context(**LAPTOP) as context,
    ):
        tab = Tab(context, f"http://127.0.0.1:{port}")
        tab.page.get_by_text("Shuffle").click()
        tab.page.get_by_label("Researcher's panel").click()
        tab.type("Text form", method)
        tab.page.get_by_label("Researcher's panel").click()
        runs = [time_search(tab, query) for query in range(search_count + 1)][1:]  # The first warms up.
    mark, refine = (median(time for times in kind for time in times) for kind in zip(*runs, strict=True))
    return refine, f"{len(index):>9,} images: refine {refine:.2f} s, mark to tray {mark:.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("small", type=Path)
    parser.add_argument("large", type=Path)
    parser.add_argument("--searches", type=int, default=5, help=f"on each directory, of {ROUNDS} rounds each")
    parser.add_argument("--method", default="classic")
    parser.add_argument(
        "--stand-in", dest="method", action="store_const", const=stand_ins.make_smart_method()
    )
    args = parser.parse_args()
    if not find_chromium():
        parser.error("Chromium or Chrome must be on the PATH")
    with chromium() as browser:
        small, large = (
            benchmark_directory(browser, directory, args.method, args.searches)
            for directory in (args.small, args.large)
        )
    print(small[1], large[1], f"refine, large to small: {large[0] / small[0]:.2f}x", sep="\n")


if __name__ == "__main__":
    main()
