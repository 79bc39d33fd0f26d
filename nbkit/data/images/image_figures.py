"""What the data report says about images."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

from nbkit.data.example import Picture
from nbkit.data.images.image_files import describe, thumbnail
from nbkit.data.report import Thumbnail

_SHOWN = 6


def describe_images(rows: Sequence[int], pictures: Sequence[Sequence[Picture]]) -> dict[str, Any]:
    """The `DataReport` fields. The thumbnails go from the costliest image to the cheapest."""
    first_uses = {
        one.key: (one, row) for row, listed in reversed(list(zip(rows, pictures, strict=True))) for one in listed
    }
    found = sorted(first_uses.values(), key=lambda use: (-use[0].tokens, use[1]))
    if not found:
        return {}
    tokens = [picture.tokens for picture, _ in found]
    places = sorted({round(at * (len(found) - 1) / (_SHOWN - 1)) for at in range(_SHOWN)})
    return {
        "image_count": len(found),
        "image_tokens": {"min": tokens[-1], "50%": median_low(tokens), "max": tokens[0]},
        "thumbnails": [
            Thumbnail(row, *describe(Path(picture.path)).size, picture.tokens, thumbnail(Path(picture.path)))
            for picture, row in (found[at] for at in places)
        ],
    }
