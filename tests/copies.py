"""Synthetic photos, edits that produce near-duplicates, and hard negatives."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from tests.pages import load_font, make_logo, make_random_text


def make_photo(seed, size=(400, 300)):
    """Return a dead-leaves image with multi-scale noise, whose keypoints resemble those of a photo."""
    rng, image = np.random.default_rng([4, seed]), Image.new("RGB", size)
    draw = ImageDraw.Draw(image)
    for radius in np.geomspace(max(size) / 2, 3, 260):
        corners = rng.uniform(0, size) + rng.uniform(-radius, radius, (4, 2))
        draw.polygon(
            corners.ravel().tolist(), tuple((rng.integers(40, 216) + rng.integers(-40, 40, 3)).tolist())
        )
    noise_layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (6, 60)]
    for noise, fraction in zip(noise_layers, (0.3, 0.12), strict=True):
        image = Image.blend(image, noise.resize(size, Image.Resampling.BICUBIC), fraction)
    return image.filter(ImageFilter.GaussianBlur(0.6))


def crop_randomly(image, rng, min_fraction, max_fraction):
    size = (
        np.array(image.size)
        * rng.uniform(min_fraction, max_fraction)
        * rng.uniform(0.88, 1.12, 2).clip(max=1 / max_fraction)
    )
    corner = rng.uniform(0, np.array(image.size) - size)
    return image.crop(np.rint([*corner, *(corner + size)]).astype(int).tolist())


def recompress_jpeg(image, quality):
    image.save(file := BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def apply_sepia(image, rng):
    return ImageOps.colorize(image.convert("L"), "#201000", "#fff0d0", "#a07040")


def apply_tone_curves(image, rng):
    curves = 255 * np.linspace(0, 1, 256) ** (rng.uniform(0.55, 1.7) * rng.uniform(0.85, 1.15, (3, 1)))
    return ImageEnhance.Color(image.point(curves.astype(int).ravel().tolist())).enhance(rng.uniform(0.4, 1.7))


def add_vignette(image, rng):
    mask = Image.radial_gradient("L").resize(image.size).point(lambda level: level**2 // 400)
    return Image.composite(Image.new("RGB", image.size), ImageEnhance.Contrast(image).enhance(1.3), mask)


def add_frame(image, rng):
    inner_frame = ImageOps.expand(
        image, int(image.width * rng.uniform(0.03, 0.15)), str(rng.choice(["ivory", "black"]))
    )
    return ImageOps.expand(inner_frame, image.width // 40, "saddlebrown")


def make_screenshot(image, rng):
    """Return a phone screenshot that shows `image` between an app's toolbars."""
    background, foreground = ("white", "black") if rng.random() < 0.5 else ("#121218", "white")
    screen, photo = Image.new("RGB", (450, 950), background), ImageOps.contain(image, (450, 600))
    screen.paste(photo, ((450 - photo.width) // 2, top := int(rng.integers(120, 220))))
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, 450, 60), "#3b5998")
    draw.ellipse((12, top - 48, 50, top - 10), "orange")
    for x, y in (
        (16, 18),
        (60, top - 40),
        (12, top + photo.height + 16),
        (12, top + photo.height + 44),
        (40, 910),
    ):
        draw.text((x, y), make_random_text(rng, 4), foreground, load_font(18))
    return screen


def add_caption(image, rng, text=None):
    image, text = image.copy(), text or make_random_text(rng, 3).upper()
    position = (image.width / 2, image.height * rng.choice([0.12, 0.88]))
    style = {"font": load_font(image.width // 12), "anchor": "mm", "stroke_width": 2, "stroke_fill": "black"}
    ImageDraw.Draw(image).text(position, text, str(rng.choice(["white", "yellow"])), **style)
    return image


def add_watermark(image, rng):
    """Overlay a translucent watermark, which is the same for every image."""
    mask = Image.new("L", image.size)
    mask.paste(
        ImageOps.invert(make_logo(7, side := min(image.size) // 3).convert("L")), (side // 4, side // 4)
    )
    centre = (image.width / 2, image.height * 0.6)
    ImageDraw.Draw(mask).text(centre, "Stock Photos", 150, load_font(image.width // 8), "mm")
    return Image.composite(Image.new("RGB", image.size, "white"), image, mask)


def add_sticker(image, rng):
    """Overlay a uniform disc with a word on it."""
    image, side = image.copy(), image.width // 5
    x, y = rng.uniform(0, np.array(image.size) - side).tolist()
    draw = ImageDraw.Draw(image)
    draw.ellipse((x, y, x + side, y + side), str(rng.choice(["red", "gold", "black", "teal"])))
    draw.text((x + side / 2, y + side / 2), "NEW", "white", load_font(side // 3), "mm")
    return image


def add_occluder(scene, occluder, rng):
    """Return a hard negative: `scene` from a fixed camera, with `occluder` in front of it."""
    scene, size = (
        scene.copy(),
        np.rint(scene.height * rng.uniform(0.15, 0.5) * np.array([0.45, 1])).astype(int),
    )
    ImageDraw.Draw(mask := Image.new("L", size.tolist())).ellipse((1, 1, *(size - 2).tolist()), 255)
    corner = rng.integers(0, np.array(scene.size) - size).tolist()
    scene.paste(ImageOps.fit(occluder, mask.size), corner, mask.filter(ImageFilter.GaussianBlur(0.7)))
    return scene


def add_noise(image, rng):
    noise = rng.normal(0, 8, (image.height, image.width, 1))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def add_ornate_frame(image, rng):
    """Add a fixed, patterned frame that covers more than half of the result."""
    frame = Image.new("RGB", (512, 384))
    for number in range(48):
        frame.paste(ImageOps.invert(make_logo(number, 64)), (number % 8 * 64, number // 8 * 64))
    frame.paste(image.resize((320, 220)), (96, 82))
    return frame


def make_collage(first, second):
    sheet = Image.new("RGB", (first.width + second.width, max(first.height, second.height)), "white")
    sheet.paste(first)
    sheet.paste(second, (first.width, 0))
    return sheet


COPY_EDITS = {
    "thumbnail": lambda image, rng: recompress_jpeg(
        ImageOps.contain(image, (int(rng.integers(130, 240)),) * 2), 35
    ),
    "soft": lambda image, rng: image.filter(ImageFilter.BoxBlur(rng.uniform(1.5, 4))),
    "sharpened": lambda image, rng: ImageOps.scale(image, 1.6).filter(ImageFilter.UnsharpMask(3, 150)),
    "noisy": add_noise,
    "grey": lambda image, rng: ImageOps.autocontrast(image.getchannel("G"), 2).convert("RGB"),
    "sepia": apply_sepia,
    "toned": apply_tone_curves,
    "vignetted": add_vignette,
    "stretched": lambda image, rng: image.resize((int(image.width * rng.uniform(0.75, 1.3)), image.height)),
    "flipped": lambda image, rng: image.transpose(int(rng.integers(7))),
    "askew": lambda image, rng: image.rotate(
        rng.uniform(-20, 20), Image.Resampling.BILINEAR, rng.random() < 0.5
    ),
    "framed": add_frame,
    "posted": make_screenshot,
    "titled": add_caption,
    "watermarked": add_watermark,
    "stickered": add_sticker,
    "trimmed": lambda image, rng: crop_randomly(image, rng, 0.7, 0.95),
    "half": lambda image, rng: crop_randomly(image, rng, 0.4, 0.7),
    "quarter": lambda image, rng: crop_randomly(image, rng, 0.22, 0.35),
    "zoomed": lambda image, rng: ImageOps.scale(crop_randomly(image, rng, 0.3, 0.5), 2.5),
    "several": lambda image, rng: recompress_jpeg(
        apply_sepia(ImageOps.mirror(crop_randomly(image, rng, 0.6, 0.9)), rng), 50
    ),
}


def choose_position(image, rng):
    """Return a random (x, y), and the colour that contrasts with the image there."""
    x, y = rng.integers(0, np.array(image.size) - (40, 16)).tolist()
    return x, y, "white" if np.asarray(image.crop((x, y, x + 8, y + 12))).mean() < 128 else "black"


def add_digit(image, rng):
    x, y, colour = choose_position(image := image.copy(), rng)
    ImageDraw.Draw(image).text((x, y), str(rng.integers(10)), colour, load_font(11))
    return image


def add_dot(image, rng):
    x, y, colour = choose_position(image := image.copy(), rng)
    ImageDraw.Draw(image).rectangle((x, y + 4, x + 2, y + 6), colour)
    return image


def add_faint_highlight(image, rng):
    """Blend 10 % of yellow into 40 x 16 pixels."""
    x, y, _ = choose_position(image := image.copy(), rng)
    ImageDraw.Draw(image, "RGBA").rectangle((x, y, x + 39, y + 15), (255, 255, 0, 25))
    return image


def shift_brightness(image, rng):
    """Change 16 x 16 pixels by 8 levels."""
    x, y, colour = choose_position(image := image.copy(), rng)
    shift = 8 if colour == "white" else -8
    image.paste(image.crop((x, y, x + 16, y + 16)).point(lambda level: level + shift), (x, y))
    return image


SMALL_EDITS = {
    "digit": add_digit,
    "dot": add_dot,
    "highlight": add_faint_highlight,
    "shift": shift_brightness,
}


def recolour_patch(image, rng):
    """Move the red channel of 4 x 4 pixels by 40 levels, as a red-eye correction does."""
    x, y, _ = choose_position(image, rng)
    red = (pixels := np.array(image))[y : y + 4, x : x + 4, 0]
    red[:] = np.where(red < 128, red + 40, red - 40)
    return Image.fromarray(pixels)


def add_faint_watermark(image, rng):
    """Brighten the strokes of a line of text by 4 levels."""
    mark, centre = Image.new("RGB", image.size), (image.width / 2, image.height * rng.uniform(0.3, 0.7))
    ImageDraw.Draw(mark).text(centre, "Stock Photos", (4, 4, 4), load_font(image.width // 7), "mm")
    return ImageChops.add(image, mark)


FAINT_EDITS = {
    "red_eye": recolour_patch,
    "watermark": add_faint_watermark,
    "saturation": lambda image, rng: ImageEnhance.Color(image).enhance(1.1),
    "sharpen": lambda image, rng: image.filter(ImageFilter.UnsharpMask(1, 30, 0)),
    "blur": lambda image, rng: image.filter(ImageFilter.GaussianBlur(0.5)),
}
