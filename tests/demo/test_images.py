import gzip
import struct

import numpy as np
import pytest

from cbopt.suite import images
from cbopt.suite.errors import InputError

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


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no train-images"),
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
