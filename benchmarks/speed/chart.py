"""The ratios as an SVG chart. It paints its own background, so it suits any page."""

import math
from html import escape

from benchmarks.harness import times
from benchmarks.speed.plan import STORES, SYNCS

WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 900, 290, 710, 96, 16, 14
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 17px; font-weight: 600 } .soft { fill: #59636e; font-size: 12px }
.page { fill: #fff } .grid { stroke: #d1d9e0 } .ink { stroke: #1f2328 }
.sqlite { fill: #2f7ed8 } .postgres { fill: #e08a1e } .distant { fill: #8250df }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .soft { fill: #9198a1 }
  .page { fill: #0d1117 } .grid { stroke: #3d444d } .ink { stroke: #f0f6fc }
}"""


def draw(comparisons):
    """One bar per workload and store, from parity, for the first kind of sync that was measured."""
    sync = comparisons[0].sync
    lines = [line for line in comparisons if line.sync == sync and line.target]
    values = [1, 2, *(value for line in lines for value in (line.ratio, line.target))]
    low, high = math.floor(math.log2(min(values))), math.ceil(math.log2(max(values)))

    def x(ratio):
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - low) / (high - low)

    bars, y = [], TOP
    for title in dict.fromkeys(line.title for line in lines):
        group = [line for line in lines if line.title == title]
        bars.append(_text(20, y + len(group) * BAR / 2 + 4, title))
        for line in group:
            start, end = sorted([x(1), x(line.ratio)])
            bars += [
                _box(start, y + 1, max(end - start, 1), BAR - 2, line.store),
                _mark(x(line.target), y + BAR / 2),
                _text(RIGHT + 56, y + 12, times(line.ratio), anchor="end"),
                _text(RIGHT + 64, y + 12, line.peer.partition(" (")[0], "soft"),
            ]
            y += BAR
        y += GAP
    title = "How many times better than the best peer"
    frame = [
        _box(0, 0, WIDTH, y + 30, "page"),
        _text(20, 32, title, "title"),
        _text(20, 52, f"Onceward's default settings, with {SYNCS[sync]}. Log scale.", "soft"),
        _mark(LEFT + 386, 72),
        _text(LEFT + 398, 77, "Target"),
    ]
    for at, (store, name) in zip((LEFT, LEFT + 96, LEFT + 212), STORES.items(), strict=True):
        frame += [_box(at, 66, 12, 12, store), _text(at + 18, 77, name)]
    for power in range(low, high + 1):
        at, style = x(2**power), "grid" if power else "ink"
        frame.append(f'<path class="{style}" d="M{at:.1f} {TOP - 6}V{y - 6}"/>')
        frame.append(_text(at, y + 12, times(2**power), "soft", "middle"))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 30}" role="img">'
    return "\n".join(
        [head, f"<title>{title}</title><style>{STYLE}</style>", *frame, *bars, "</svg>\n"]
    )


def _text(x, y, text, style="", anchor="start"):
    return f'<text x="{x:.1f}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(text)}</text>'


def _box(x, y, width, height, style):
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" class="{style}"/>'


def _mark(x, y):
    return f'<path class="ink page" stroke-width="1.5" d="M{x:.1f} {y - 5}l5 5-5 5-5-5z"/>'
