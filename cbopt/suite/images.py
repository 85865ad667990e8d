"""Reads a training set of labelled images, from MNIST-format files or a Keras-style archive."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path

import jax
import numpy as np

from cbopt.comparison.errors import InputError

_SUBFOLDERS = ("*", "raw/*", "*/*", "*/raw/*")  # torchvision writes <root>/<Name>/raw
_IDX_NAME = re.compile(r"(.*train-)images[-.]idx3-ubyte(\.gz)?", re.IGNORECASE)
_OVERSHOOT = 0.25  # of the range: rounding leaves a little, and bicubic resizing up to this much
_DARKEST = 32  # the least that the brightest pixel of a data set can be, out of 255
_READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile)


def load(source: Path, side: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Float32 images, flattened and scaled to [0, 1], and their int32 labels.

    With `side`, each is first reduced to that many grey pixels each way.
    """
    images_file = labels_file = _locate(source.expanduser())
    if images_file.suffix.lower() == ".npz":
        images, labels = _read_npz(images_file)
    else:
        labels_file = _labels_beside(images_file)
        images, labels = _read_idx(images_file, 3), _read_idx(labels_file, 1)
    if len(images) != len(labels):
        raise InputError(
            f"{labels_file}: {len(labels)} labels do not match the {len(images)} images in "
            f"{images_file.name}; use files from the same data set"
        )
    if not images.size:
        raise InputError(f"{images_file}: it holds no images")
    pixels = _opaque(_scaled(images, images_file))
    if side is not None:
        pixels = _reduced(pixels, side, images_file)
    return pixels.reshape(len(pixels), -1), _classes(labels, labels_file)


def _locate(source: Path) -> Path:
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    if source.is_file():
        if source.suffix.lower() == ".npz" or _IDX_NAME.fullmatch(source.name):
            return source
        raise InputError(f"{source}: expected a folder, a .npz file or train-images-idx3-ubyte")
    for pattern in _SUBFOLDERS:
        files = sorted(path for path in source.glob(pattern) if path.is_file())
        files = [path for path in files if not path.name.startswith("._")]  # macOS's metadata
        idx = [(path, match) for path in files if (match := _IDX_NAME.fullmatch(path.name))]
        # torchvision keeps each file both packed and unpacked; those are one data set.
        sets = list({(path.parent, match[1]): path for path, match in reversed(idx)}.values())
        sets = sets or [path for path in files if path.suffix.lower() == ".npz"]
        if len(sets) > 1:
            names = ", ".join(sorted(str(path.relative_to(source)) for path in sets))
            raise InputError(f"{source}: it holds several data sets ({names}); name one of them")
        if sets:
            return sets[0]
    raise InputError(f"{source}: it holds no train-images-idx3-ubyte[.gz] and no .npz file")


def _labels_beside(images_file: Path) -> Path:
    prefix = _IDX_NAME.sub(r"\1", images_file.name)
    name = re.compile(re.escape(prefix) + r"labels[-.]idx1-ubyte(\.gz)?", re.IGNORECASE)
    folders = [images_file.parent]
    if _IDX_NAME.fullmatch(images_file.parent.name):  # unpacked into a folder for each file
        folders += [path for path in images_file.parents[1].iterdir() if name.fullmatch(path.name)]
    for path in (path for folder in folders for path in sorted(folder.glob("*"))):
        if name.fullmatch(path.name) and path.is_file():
            return path
    missing = images_file.with_name(f"{prefix}labels-idx1-ubyte")
    raise InputError(f"{missing}[.gz]: no such file; the labels must lie beside the images")


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        data = path.read_bytes()
        if data[:2] == b"\x1f\x8b":  # by content: browsers unpack files and keep the name
            data = gzip.decompress(data)
    except _READ_ERRORS as error:
        raise InputError(f"{path}: truncated or unreadable ({error})") from error
    header = 4 + 4 * rank
    if len(data) < header:
        raise InputError(f"{path}: truncated; {len(data)} bytes are less than a header")
    if data[:4] != bytes([0, 0, 8, rank]):
        raise InputError(
            f"{path}: not an IDX file of {'images' if rank == 3 else 'labels'}; it starts with "
            f"0x{data[:4].hex()}, not 0x0000080{rank}"
        )
    shape = struct.unpack(f">{rank}I", data[4:header])
    claimed, held = math.prod(shape), len(data) - header
    if claimed != held:
        raise InputError(
            f"{path}: {'truncated' if held < claimed else 'too long'}; its header claims "
            f"{claimed} bytes of data and it holds {held}"
        )
    if not claimed:
        raise InputError(f"{path}: it holds no images; its header gives the shape {shape}")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        if not {"x_train", "y_train"} <= set(names):
            raise InputError(f"{path}: it needs the arrays x_train and y_train, but has {names}")
        with np.load(path) as arrays:
            images, labels = np.asarray(arrays["x_train"]), np.asarray(arrays["y_train"])
    except (*_READ_ERRORS, ValueError, MemoryError, OverflowError) as error:
        raise InputError(f"{path}: truncated, or not a .npz file of numbers ({error})") from error
    if images.ndim < 2 or labels.ndim == 0 or math.prod(labels.shape[1:]) != 1:
        raise InputError(
            f"{path}: x_train has shape {images.shape} and y_train {labels.shape}; expected one "
            "image and one class number for each example"
        )
    return images, labels.ravel()


def _scaled(images: np.ndarray, path: Path) -> np.ndarray:
    if images.dtype.kind not in "buif":
        raise InputError(f"{path}: pixels must be numbers from 0 to 255, or from 0 to 1")
    low, high = float(images.min()), float(images.max())
    scale = 1 if high <= 1 + _OVERSHOOT else 255
    # Floats that end just above 1 may be standardised, or on either scale.
    is_unclear = images.dtype.kind == "f" and scale == 255 and high < _DARKEST
    if is_unclear and (images % 1).any():
        raise InputError(
            f"{path}: the brightest pixel is {high:.4g}; scale them to end at 1 or 255"
        )
    slack = _OVERSHOOT * scale if images.dtype.kind == "f" else 0
    if not -slack <= low <= high <= scale + slack:
        raise InputError(
            f"{path}: pixels must be numbers from 0 to 255, or from 0 to 1; these are from "
            f"{low:.4g} to {high:.4g}"
        )
    return np.clip(images.astype(np.float32) / np.float32(scale), 0, 1)


def _opaque(images: np.ndarray) -> np.ndarray:
    """Images with an alpha channel as they look on black, which is MNIST's background."""
    has_alpha = images.ndim == 4 and images.shape[-1] in (2, 4)
    return images[..., :-1] * images[..., -1:] if has_alpha else images


def _reduced(images: np.ndarray, side: int, path: Path) -> np.ndarray:
    if images.ndim not in (3, 4) or (images.ndim == 4 and images.shape[-1] > 4):
        raise InputError(
            f"{path}: the images have shape {images.shape[1:]}; this problem resizes them, so it "
            "needs height × width, or height × width × channels"
        )
    grey = images.mean(-1) if images.ndim == 4 else images
    return np.asarray(jax.image.resize(grey, (len(grey), side, side), "linear"))


def _classes(labels: np.ndarray, path: Path) -> np.ndarray:
    if labels.dtype.kind not in "uif" or not np.isin(labels, np.arange(10_000)).all():
        raise InputError(f"{path}: labels must be whole numbers from 0 to 9999")
    return labels.astype(np.int32)
