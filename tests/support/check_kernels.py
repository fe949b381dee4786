"""Runs saved cases on a library of kernels. It imports little, since it also runs under a sanitizer."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime

SETS = ("", "avx2", "plain")
"""Values of S1RT_KERNELS."""


def session_for(model, library, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = (
        False  # so that the sanitizer sees each tensor
    )
    if library:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def check_all(folder, library):
    """Return how many cases agreed with their saved results, and were the same on one thread and on three."""
    paths = sorted(Path(folder).glob("*.onnx"))
    for path in paths:
        feed, expected = (dict(np.load(path.with_suffix(f".{part}.npz"))) for part in ("in", "out"))
        one, three = (session_for(path, library, threads).run(None, feed) for threads in (1, 3))
        for actual, again, wanted in zip(one, three, expected.values(), strict=True):
            np.testing.assert_array_equal(actual, again, path.stem)
            if actual.dtype == np.uint8:  # a value in the middle between two codes may round to either
                apart = abs(actual.astype(int) - wanted)
                assert apart.max() <= 1 and apart.mean() < 1e-3, path.stem
            else:
                np.testing.assert_allclose(actual, wanted, 2e-5, 2e-5, False, path.stem, strict=True)
    return len(paths)


if __name__ == "__main__":
    for limit in SETS:
        os.environ["S1RT_KERNELS"] = limit
        print(check_all(*sys.argv[1:]))
