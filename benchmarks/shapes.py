"""Pairs whose better answer shows only in the image: a shape's colour, drawn by program."""

import random

from PIL import Image, ImageDraw

# The words mean nothing, so no model knows the answer beforehand. Each is chosen as often as it is rejected.
NAMES = {"red": "Dax.", "blue": "Wug."}


def pairs(count, seed):
    generator, rows = random.Random(seed), []
    for number in range(count):
        colour, other = list(NAMES)[:: 1 if number % 2 else -1]
        image = Image.new("RGB", (256, 256), (generator.randint(200, 255),) * 3)
        size = generator.randint(80, 160)
        left, top = (generator.randint(0, 256 - size) for _ in range(2))
        draw = generator.choice([ImageDraw.Draw(image).ellipse, ImageDraw.Draw(image).rectangle])
        draw((left, top, left + size, top + size), fill=colour)
        rows.append(
            {"image": image, "prompt": "What is this called?", "chosen": NAMES[colour], "rejected": NAMES[other]}
        )
    return rows
