"""A folder of real photographs, taken from the samples' inputs."""

import numpy as np
from PIL import Image

from support.environment import sample


def save_photos(folder):
    folder.mkdir()
    for name, model in (("cat.jpg", "mobilenet_v2_int8"), ("bird.jpg", "deeplab_uint8")):
        (pixels,) = np.load(sample(f"models/{model}/inputs.npz")).values()
        Image.fromarray(pixels[0].view(np.uint8)).resize((640, 480)).save(folder / name, quality=95)
    return folder
