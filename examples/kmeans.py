"""Reduce a photograph to k colours with k-means, and write it as a PNG.

    python examples/kmeans.py [IMAGE] [-k N] [-o OUT.png] [--device NAME]

K-means starts from a guess at the palette and repeats two steps: give each pixel to its nearest
colour, then move each colour to the mean of its pixels. Each step is a kernel here, and a third
paints the result. Read them in order: they bring in vectors, shared memory, plane operations
and atomics.

All arithmetic is on integers. Their sums do not depend on the order in which units add to them,
so every run, on every device, gives the same picture as NumPy does.
"""

import argparse
import importlib.resources
import sys
import time
from pathlib import Path
from typing import NoReturn

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

import cubelet as cb

ITERATIONS = 20
MOST_COLOURS = 256
CUBE_DIM = 128
# A cube's sums are i32, which this many pixels of up to 255 cannot overflow.
PIXELS_PER_CUBE = 4096


# The kernels. `pixels` is u8 of shape (n, 4): red, green, blue, alpha. `palette` is i32 of
# shape (k, 4), with 0 in place of alpha.


@cb.func
def quads(x):
    """An (n, 4) tensor as n vectors, so that one load or store moves a whole pixel."""
    return x.vectors(4)[:, 0]


@cb.func
def nearest(pixel, colours):
    """The index of the colour closest to a pixel. A `@cb.func` is inlined into its callers."""
    best, least = 0, cb.i32.max
    for c in range(len(colours)):
        # Operators apply to each element of a vector, and arithmetic on u8 gives i32.
        difference = (pixel - colours[c])[:3]
        distance = cb.dot(difference, difference)
        if distance < least:
            best, least = c, distance
    return best


@cb.kernel
def add_up(pixels: cb.Tensor, palette: cb.Tensor, totals: cb.Tensor, k: cb.Comptime[int]):
    """Add (red, green, blue, 1) of each pixel to the row of `totals` for its nearest colour.

    If every pixel added to `totals` itself, all units would queue for the same few addresses.
    So the sum has three levels: the plane, then the cube, then the whole launch.
    """
    # Shared memory belongs to one cube. Its shape is fixed when compiling, hence `cb.Comptime`.
    colours = quads(cb.shared((k, 4), cb.i32))
    sums = quads(cb.shared((k, 4), cb.i32))
    for c in range(cb.UNIT_POS, k, cb.CUBE_DIM):
        colours[c] = quads(palette)[c]
        sums[c] = 0
    cb.sync_cube()  # No unit goes on until every unit has done its part of the above.

    # Neighbouring units take neighbouring pixels, which is the fastest way to read memory.
    first = cb.CUBE_POS * PIXELS_PER_CUBE
    for i in range(first + cb.UNIT_POS, min(first + PIXELS_PER_CUBE, len(pixels)), cb.CUBE_DIM):
        pixel = quads(pixels)[i]
        red, green, blue, alpha = cb.i32(pixel)
        if alpha == 0:
            continue  # What cannot be seen has no say in the palette.
        c = nearest(pixel, colours)
        share = cb.vector(red, green, blue, 1)
        # Plane operations combine the units that run together, without touching memory.
        # Neighbours often have the same nearest colour, and then one unit can add for all.
        if cb.plane_min(c) == cb.plane_max(c):
            total = cb.plane_sum(share)
            if cb.plane_elect():
                cb.atomic_add(sums, c, total)
        else:
            cb.atomic_add(sums, c, share)
    cb.sync_cube()

    # Other cubes add to `totals` at the same time, so this is atomic too.
    for c in range(cb.UNIT_POS, k, cb.CUBE_DIM):
        cb.atomic_add(quads(totals), c, sums[c])


@cb.kernel
def move_colours(totals: cb.Tensor, palette: cb.Tensor):
    """Move each colour to the rounded mean of its pixels, and clear its totals."""
    c = cb.ABSOLUTE_POS
    red, green, blue, count = quads(totals)[c]
    if count > 0:
        quads(palette)[c] = (cb.vector(red, green, blue, 0) + count // 2) // count
    quads(totals)[c] = 0


@cb.kernel
def paint(pixels: cb.Tensor, palette: cb.Tensor, out: cb.Tensor):
    """Replace each pixel by its nearest colour, keeping its alpha."""
    i = cb.ABSOLUTE_POS
    pixel, colours = quads(pixels)[i], quads(palette)
    red, green, blue, _ = colours[nearest(pixel, colours)]
    quads(out)[i] = cb.vector(red, green, blue, pixel[3])


def reduce_with_cubelet(pixels, palette, device, iterations=ITERATIONS):
    n, k = len(pixels), len(palette)
    # A launch runs where its tensors live, and these stay on the device until the end.
    pixels = cb.asarray(pixels, device=device)
    palette = cb.asarray(palette, device=device, copy=True)
    totals = cb.zeros((k, 4), cb.i64, device=device)
    out = cb.empty((n, 4), cb.u8, device=device)
    cubes = -(-n // PIXELS_PER_CUBE)
    for _ in range(iterations):
        # `[count, size]` chooses the cubes, as a kernel with shared memory must.
        add_up[cubes, CUBE_DIM](pixels, palette, totals, k)
        # `.over(n)` runs exactly n units and leaves the cubes to the compiler.
        move_colours.over(k)(totals, palette)
    paint.over(n)(pixels, palette, out)
    return out.numpy()  # This waits for the launches.


# The same algorithm in NumPy, to check against and to time.


def nearest_with_numpy(points, colours):
    # |p - c|² is |p|² - 2 p·c + |c|², whose first term cannot change the choice. That makes it
    # a matrix product, exact in f32 for numbers this small. Blocks keep it in the cache.
    colours = colours.astype(np.float32)
    weights, norms = -2 * colours.T, (colours**2).sum(axis=1)
    labels, step = np.empty(len(points), np.intp), 2**17 // len(colours)
    for start in range(0, len(points), step):
        scores = points[start : start + step] @ weights
        scores += norms
        scores.argmin(axis=1, out=labels[start : start + step])
    return labels


def reduce_with_numpy(pixels, palette, iterations=ITERATIONS):
    colours, k = palette[:, :3].copy(), len(palette)
    points = pixels[:, :3].astype(np.float32)
    visible = points[pixels[:, 3] > 0]
    channels = np.ascontiguousarray(visible.T, np.float64)
    for _ in range(iterations):
        labels = nearest_with_numpy(visible, colours)
        counts = np.bincount(labels, minlength=k)[:, None]
        sums = np.stack([np.bincount(labels, channel, k) for channel in channels], axis=1)
        colours = np.where(counts > 0, (sums + counts // 2) // np.maximum(counts, 1), colours)
    out = pixels.copy()
    out[:, :3] = colours.astype(np.uint8)[nearest_with_numpy(points, colours)]
    return out


# Everything else is ordinary Python.


def first_palette(pixels, k):
    """Up to k different colours of the picture, each likely to be far from those before it."""
    random = np.random.default_rng(0)
    visible = pixels[pixels[:, 3] > 0] if pixels[:, 3].any() else pixels
    # Candidates are distinct colours, so a picture that has no more than k comes back unchanged.
    opaque = np.ascontiguousarray(visible | np.array([0, 0, 0, 255], np.uint8))
    packed, counts = np.unique(opaque.view(np.uint32), return_counts=True)
    if len(packed) > 2**14:
        packed = random.choice(packed, 2**14, p=counts / counts.sum())
        counts = np.ones_like(counts, shape=2**14)
    candidates = packed.view(np.uint8).reshape(-1, 4) * np.array([1, 1, 1, 0], np.int32)
    chosen: list[np.ndarray] = []
    distances = np.full(len(candidates), 4 * 255**2)
    while len(chosen) < k and distances.any():
        weights = counts * distances
        chosen.append(random.choice(candidates, p=weights / weights.sum()))
        distances = np.minimum(distances, ((candidates - chosen[-1]) ** 2).sum(axis=1))
    return np.array(chosen)


def read_image(path):
    """The picture, upright, as u8 of shape (height, width, 4); and its colour profile, if any."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
    if image.mode != "F" and not image.mode.startswith("I"):
        return np.asarray(image.convert("RGBA")), profile
    # Pillow would clip these deep greys to 255 where they need scaling.
    deep = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    white = max(deep.max(), 1 if image.mode == "F" else 65535)
    grey = np.rint(deep.clip(0) * (255 / white))
    alpha = np.where(deep == image.info.get("transparency", np.nan), 0, 255)
    return np.dstack([grey, grey, grey, alpha]).astype(np.uint8), None


def write_image(path, picture, profile):
    opaque = (picture[..., 3] == 255).all()
    image = Image.fromarray(picture[..., :3] if opaque else picture)
    image.save(path, "PNG", icc_profile=profile)


def fail(message: str) -> NoReturn:
    sys.exit(f"kmeans.py: {message}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(message)


def parse(argv):
    parser = Parser(description="Reduce a photograph to k colours.")
    parser.add_argument("image", nargs="?", type=Path, help="default: a scikit-image photograph")
    parser.add_argument("-k", type=int, default=16, metavar="N", help="colours (default: 16)")
    parser.add_argument("-o", type=Path, metavar="OUT.png", help="default: ./IMAGE-kN.png")
    parser.add_argument("--device", metavar="NAME", help="such as cpu or vulkan")
    options = parser.parse_args(argv)
    if not 1 <= options.k <= MOST_COLOURS:
        fail(f"-k must be from 1 to {MOST_COLOURS}, not {options.k}")
    if options.image is None:
        try:
            options.image = Path(str(importlib.resources.files("skimage")), "data", "astronaut.png")
        except ModuleNotFoundError:
            fail("name an image, or install scikit-image for the default one")
    options.o = options.o or Path(f"{options.image.stem}-k{options.k}.png")
    return options


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), 1000 * (time.perf_counter() - start)


def main(argv=None):
    options = parse(argv)
    try:
        picture, profile = read_image(options.image)
    except UnidentifiedImageError:
        fail(f"{options.image} is not an image")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        fail(f"cannot read {options.image}: {getattr(error, 'strerror', None) or error}")
    if options.o.exists() and options.o.samefile(options.image):
        fail(f"{options.o} is the input; choose another name with -o")
    pixels = picture.reshape(-1, 4)
    palette = first_palette(pixels, options.k)

    try:
        device = cb.device(options.device)
        # A kernel compiles on its first launch, so one short run keeps that out of the timing.
        _, first = timed(reduce_with_cubelet, pixels, palette, device, 1)
        _, again = timed(reduce_with_cubelet, pixels, palette, device, 1)
        ours, our_time = timed(reduce_with_cubelet, pixels, palette, device)
    except cb.Error as error:
        fail(error.message)
    theirs, their_time = timed(reduce_with_numpy, pixels, palette)

    try:
        write_image(options.o, ours.reshape(picture.shape), profile)
    except OSError as error:
        fail(f"cannot write {options.o}: {error.strerror or error}")
    height, width, _ = picture.shape
    same, largest = (ours == theirs).all(axis=1).mean(), abs(ours.astype(int) - theirs).max()
    print(f"image      {options.image.name}, {width} x {height}")
    print(f"k-means    {len(palette)} colours, {ITERATIONS} iterations")
    print(f"device     {device.name} ({device.description})")
    print(f"Cubelet    {our_time:.1f} ms, after {max(first - again, 0):.0f} ms to compile")
    print(f"NumPy      {their_time:.1f} ms, {their_time / our_time:.1f} times as long")
    print(f"agreement  {same:.2%} of pixels identical, largest difference {largest} of 255")
    print(f"wrote      {options.o}")


if __name__ == "__main__":
    main()
