"""Small image files, and chats about them."""

import io

import numpy as np
import PIL.Image


def noise(width, height, mode="RGB", seed=0):
    channels = len(mode)
    values = np.random.default_rng([seed, width, height]).integers(0, 256, (height, width, channels), np.uint8)
    return PIL.Image.frombytes(mode, (width, height), values.tobytes())


def encoded(image, kind="PNG", orientation=None):
    file, exif = io.BytesIO(), PIL.Image.Exif()
    exif[0x0112] = orientation or 1
    image.save(file, kind, **({"exif": exif} if orientation else {}))
    return file.getvalue()


def write_pictures(folder):
    """The paths of an ordinary, a turned, a transparent, a grey and a palette image, by those names."""
    files = {
        "plain.jpg": encoded(noise(70, 50), "JPEG"),
        "turned.jpg": encoded(noise(120, 30), "JPEG", orientation=6),
        "transparent.png": encoded(noise(40, 90, "RGBA")),
        "grey.png": encoded(noise(33, 35, "L")),
        "palette.gif": encoded(noise(100, 64).convert("P"), "GIF"),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return {name.partition(".")[0]: str(folder / name) for name in files}


def turn(role, *parts):
    """A part that names a file is an image, and any other is text."""
    content = [
        {"type": "image", "image": part} if part.startswith("/") else {"type": "text", "text": part} for part in parts
    ]
    return {"role": role, "content": content}


def chats(pictures):
    """Images before, between, after and without text, several in a chat, and chats that have none."""
    plain, turned, transparent, grey, palette = pictures.values()
    conversations = [
        [turn("user", plain, "What is this?"), turn("assistant", "Noise.")],
        [turn("user", "Say hello."), turn("assistant", "Hello.")],
        [turn("user", "Compare ", turned, " with\n", transparent), turn("assistant", "One is thin.")],
        [turn("user", grey), turn("assistant", "Grey."), turn("user", "And?", palette), turn("assistant", "Wide.")],
        [turn("user", "Count."), turn("assistant", "One."), turn("user", "Go on."), turn("assistant", "Two.")],
        [turn("user", "Hi."), turn("assistant", "Yes?"), turn("user", turned), turn("assistant", "Tall.")],
    ]
    return [{"messages": messages} for messages in conversations]


def mostly_text(pictures, count):
    """Distinct chats of uneven lengths, of which every fifth has an image."""
    paths = list(pictures.values())
    questions = [[*paths[n // 5 % 5 :][: n % 5 == 0], f"Question {n}" + "?" * (n % 7)] for n in range(count)]
    return [
        {"messages": [turn("user", *parts), turn("assistant", "Yes" + "!" * (n % 4))]}
        for n, parts in enumerate(questions)
    ]
