"""Draws figures as SVG and PNG. Run as a script, it does so for a large report's process."""

import base64
import json
import re
import sys
from typing import Any


def svg_size(svg: str) -> tuple[float, float]:
    found = re.search(r'viewBox="0 0 ([\d.]+) ([\d.]+)"', svg)
    assert found
    return float(found[1]), float(found[2])


def svg_of(sheet: dict[str, Any] | str) -> str:
    """A Vega-Lite specification as SVG. A drawing is that already."""
    import vl_convert

    if isinstance(sheet, str):
        return sheet
    return vl_convert.vegalite_to_svg(sheet, allowed_base_urls=[])


def svg_to_png(svg: str) -> bytes:
    """A PNG that is sharp on a dense screen, unless it is so large that it will be shown shrunk."""
    import vl_convert

    width, height = svg_size(svg)
    return vl_convert.svg_to_png(svg, scale=1.5 if width * height < 1e6 else 1)


if __name__ == "__main__":
    drawings = map(svg_of, json.load(sys.stdin))
    json.dump([(svg, base64.b64encode(svg_to_png(svg)).decode()) for svg in drawings], sys.stdout)
