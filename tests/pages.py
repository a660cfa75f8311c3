"""Seeded generators of scanned documents: letters, forms and stamped logos."""

from functools import cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

A4 = (1240, 1754)  # at 150 dpi
LETTERS = list("eeeeettttaaaooooiiinnnssshhrrddllcumwfgypbvk")
load_font = cache(ImageFont.load_default)


def make_random_text(rng, count):
    return " ".join("".join(rng.choice(LETTERS, rng.integers(2, 10))) for _ in range(count))


def make_logo(seed, side=256):
    """Return a logo of polygons and two letters, in one colour on white."""
    rng, image = np.random.default_rng([1, seed]), Image.new("RGB", (side, side), "white")
    draw, colour = ImageDraw.Draw(image), tuple(rng.permutation([20, 50, 150]).tolist())
    draw_border = draw.ellipse if seed % 2 else draw.rectangle
    draw_border((4, 4, side - 4, side - 4), outline=colour, width=side // 20)
    for number in range(7):
        corners = rng.uniform(0.3, 0.7, 2) + rng.uniform(-0.22, 0.22, (3, 2))
        draw.polygon((corners * side).ravel().tolist(), colour if number % 3 < 2 else "white")
    for position in ((0.2, 0.14), (0.52, 0.5)):
        letter = str(rng.choice(list("ABEFGKMPRSWXYZ")))
        style = {"font": load_font(side // 3), "stroke_width": side // 80}
        draw.text(np.multiply(position, side).tolist(), letter, colour, **style)
    return image


def make_letter(seed, head=None):
    """Return a page of 10-point text. `head` is the seed of an optional letterhead."""
    rng, page = np.random.default_rng([2, seed]), Image.new("RGB", A4, "white")
    draw = ImageDraw.Draw(page)
    if head is not None:
        page.paste(make_logo(head, 160), (110, 50))
        draw.text((300, 90), make_random_text(np.random.default_rng(head), 3).title(), "black", load_font(56))
    for y in range(260, rng.integers(1100, 1620), 30):
        if rng.random() > 0.15:
            draw.text(
                (110, y), make_random_text(rng, 20)[: rng.choice([98, 98, 98, 50])], "black", load_font(21)
            )
    return page


def make_form(seed):
    """Return a form whose template is fixed, and whose entries depend on `seed`."""
    template_rng, entry_rng = np.random.default_rng(3), np.random.default_rng([3, seed])
    page = Image.new("RGB", A4, "white")
    draw = ImageDraw.Draw(page)
    page.paste(make_logo(0, 160), (110, 50))
    for y in range(260, 1600, 90):
        draw.text((110, y + 14), make_random_text(template_rng, 4), "black", load_font(24))
        draw.rectangle((560, y, 1130, y + 56), outline="black", width=2)
        if y < 500:
            draw.text((580, y + 14), make_random_text(entry_rng, 2), "navy", load_font(24))
    return page


def add_stamp(page, logo, rng, fraction=0.05, over_text=False):
    """Paste `logo` at a random position and angle, at `fraction` of the shorter side. Return its box."""
    side = round(min(page.size) * fraction)
    rotated = logo.rotate(rng.uniform(0, 360), Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    resized = rotated.resize((round(side * rotated.width / logo.width),) * 2, Image.Resampling.LANCZOS)
    corner = rng.integers(20, np.array(page.size) - resized.width - 20)
    box = (*corner.tolist(), *(corner + resized.width).tolist())
    if not over_text:  # Clear the text under the logo.
        page.paste("white", np.add(box, [-8, -8, 8, 8]).tolist())
    page.paste(ImageChops.multiply(page.crop(box), resized), box)
    return tuple((np.array(box) / (page.size * 2)).tolist())


def simulate_scan(page, rng):
    """Return `page` with slight blur, darkening, noise and JPEG compression."""
    pixels = np.asarray(page.filter(ImageFilter.GaussianBlur(0.6)), np.float32) * rng.uniform(0.85, 0.97)
    pixels += 4 * rng.standard_normal((page.height, page.width, 1), np.float32)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := BytesIO(), "JPEG", quality=75)
    return Image.open(file)
