import gzip
import io
import struct
import zipfile

import numpy as np
import pytest

from cbopt.comparison.errors import InputError
from cbopt.suite import images, language

PIXELS = np.arange(5 * 2 * 3, dtype=np.uint8).reshape(5, 2, 3) * 8
LABELS = np.array([3, 0, 1, 9, 3], np.uint8)
X = b"\0\0\x08\x03" + struct.pack(">3I", 5, 2, 3) + PIXELS.tobytes()
Y = b"\0\0\x08\x01" + struct.pack(">I", 5) + LABELS.tobytes()
X_NAME, Y_NAME = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PLAIN = {X_NAME: X, Y_NAME: Y}
PACKED = {f"{name}.gz": gzip.compress(data) for name, data in PLAIN.items()}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, dict):
            np.savez(folder / name, **data)
        else:
            (folder / name).write_bytes(data)


def under(prefix, files):
    return {prefix + name: data for name, data in files.items()}


@pytest.mark.parametrize(
    ("files", "source"),
    [
        (PLAIN, ""),
        (PLAIN, X_NAME),
        (PACKED, ""),
        ({f"{X_NAME}.gz": X, Y_NAME: gzip.compress(Y)}, ""),
        ({"train-images.idx3-ubyte": X, "train-labels.idx1-ubyte": Y}, ""),
        ({f"{X_NAME}/train-images.idx3-ubyte": X, f"{Y_NAME}/train-labels.idx1-ubyte": Y}, ""),
        (under("raw/", PLAIN | PACKED), ""),
        (under("FashionMNIST/raw/", PLAIN | PACKED), ""),
        (under("emnist-digits-", PACKED), ""),
        (PLAIN | under("._", PLAIN) | {"t10k-images-idx3-ubyte": b""}, ""),
        ({"mnist.npz": {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS}}, ""),
        ({"a.npz": {"x_train": PIXELS / 255, "y_train": LABELS[:, None]}, "b.npz": {}}, "a.npz"),
    ],
)
def test_files_as_people_have_them(files, source, tmp_path):
    write(tmp_path, files)
    x, y = images.load(tmp_path / source)
    assert (x.dtype, y.dtype) == (np.float32, np.int32)
    np.testing.assert_allclose(x, PIXELS.reshape(5, 6) / 255, rtol=1e-6)
    np.testing.assert_array_equal(y, LABELS)


def loaded(folder, pixels, side=None):
    write(folder, {"d.npz": {"x_train": pixels, "y_train": LABELS}})
    return images.load(folder, side)[0]


@pytest.mark.parametrize("scale", [1, 255])
@pytest.mark.parametrize(("stray", "kept"), [(1.0000001, 1), (1.1, 1), (-1e-7, 0)])
def test_a_pixel_just_out_of_range_changes_no_other(stray, kept, scale, tmp_path):
    pixels, expected = PIXELS / 255, PIXELS.reshape(5, 6) / 255
    pixels[0, 0, 0], expected[0, 0] = stray, kept
    np.testing.assert_allclose(loaded(tmp_path, scale * pixels), expected, rtol=1e-6)


@pytest.mark.parametrize("colours", [1, 3])
def test_alpha_is_no_colour(colours, tmp_path):
    full = np.full_like(PIXELS, 255)
    for side in (None, 2):
        expected = loaded(tmp_path, np.stack([PIXELS] * colours, -1), side)
        for colour, alpha in [(PIXELS, full), (full, PIXELS)]:
            found = loaded(tmp_path, np.stack([colour] * colours + [alpha], -1), side)
            np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("text", ["\ufeffcafé é ", "cafe\u0301 e\u0301 ", "CAFÉ\r\nÉ\t"])
def test_text_has_the_same_tokens_however_it_was_saved(text, tmp_path):
    (tmp_path / "text").write_bytes((text + "café é " * 99).encode())
    # By falling count, and then by code point: é, the space, a, c and f.
    assert language.load(tmp_path / "text").tolist() == ([3, 2, 4, 0, 1, 0, 1] * 100)[:-1]


def claiming(shape):
    archive, header = io.BytesIO(), io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(archive, "w") as files:
        for name in ("x_train.npy", "y_train.npy"):
            files.writestr(name, header.getvalue())
    return {"d.npz": archive.getvalue()}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no train-images"),
        *((claiming((n, 28, 28)), "d.npz: truncated") for n in (10**20, 10**15, 2**63, -1)),
        ({"d.npz": {"x_train": PIXELS / 99, "y_train": LABELS}}, "d.npz: the brightest.* 2.343"),
        ({"d.npz": {"x_train": PIXELS / 128 - 1, "y_train": LABELS}}, "d.npz: pixels.* -1 to"),
        ({X_NAME: X}, f"{Y_NAME}.*no such file"),
        (PLAIN | {X_NAME: X[:-1]}, f"{X_NAME}: truncated; its header claims 30 bytes.*holds 29"),
        (PLAIN | {X_NAME: X[:9]}, f"{X_NAME}: truncated"),
        (
            PLAIN | {X_NAME: X[:4] + b"\xff" * 12 + X[16:]},
            f"{X_NAME}: truncated; its header claims",
        ),
        (PLAIN | {X_NAME: X[:4] + bytes(4) + b"\xff" * 8}, f"{X_NAME}: it holds no images"),
        (PLAIN | {Y_NAME: Y + b"\0"}, f"{Y_NAME}: too long"),
        (PLAIN | {Y_NAME: X}, f"{Y_NAME}: not an IDX file of labels"),
        (PLAIN | {X_NAME: b"<html>Not found</html>"}, f"{X_NAME}: not an IDX file of images"),
        (
            PLAIN | {Y_NAME: Y[:7] + b"\4" + Y[8:-1]},
            f"{Y_NAME}: 4 labels do not match the 5 images",
        ),
        (PACKED | {f"{X_NAME}.gz": gzip.compress(X)[:-9]}, f"{X_NAME}.gz: truncated"),
        (under("MNIST/raw/", PLAIN) | under("KMNIST/raw/", PLAIN), "several data sets.*KMNIST"),
        ({"d.npz": b"PK\3\4 cut short"}, "d.npz: truncated"),
        ({"d.npz": {"images": PIXELS}}, "d.npz: it needs the arrays x_train.*images"),
        ({"d.npz": {"x_train": PIXELS, "y_train": np.eye(5)}}, "d.npz: .*one class number"),
        ({"d.npz": {"x_train": PIXELS, "y_train": LABELS - 0.5}}, "d.npz: labels must be whole"),
        ({"d.npz": {"x_train": PIXELS * np.nan, "y_train": LABELS}}, "d.npz: pixels must be"),
        ({"d.npz": {"x_train": PIXELS.astype(object), "y_train": LABELS}}, "d.npz: .*of numbers"),
        ({"d.npz": {"x_train": PIXELS[:0], "y_train": LABELS[:0]}}, "d.npz: it holds no images"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name(files, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(InputError, match=message) as caught:
        images.load(tmp_path)
    assert "\n" not in str(caught.value)
