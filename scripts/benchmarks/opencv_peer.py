"""OpenCV's random resized crop, as FFCV makes it. This module runs in the `opencv` venv."""

import math
import random
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.timing import repeated


def crop_rate(seconds: float, folder: str, batch_size: int, side: int) -> float:
    """Images for each CPU-second, from files that are already in memory."""
    cv2.setNumThreads(0)  # Its own threads only add CPU time.
    files = [np.fromfile(path, np.uint8) for path in sorted(Path(folder).glob("*.jpg"))]
    batch = np.empty((batch_size, side, side, 3), np.uint8)

    def fill_batch() -> int:
        for number, out in enumerate(batch):
            pixels = cv2.imdecode(files[number % len(files)], cv2.IMREAD_COLOR_RGB)
            cv2.resize(_random_crop(pixels), (side, side), out, interpolation=cv2.INTER_AREA)
            if random.random() < 0.5:
                cv2.flip(out, 1, out)
        return batch_size

    return repeated(fill_batch, seconds, time.process_time)


def _random_crop(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    for _ in range(10):
        area, ratio = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            return pixels[top : top + rows, left : left + columns]
    return pixels
