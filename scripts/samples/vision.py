"""Conversations in LLaVA's form, about one to three drawn shapes each. The images are files beside them.

`varied/` has the same conversations, with each image stretched to a size of its own.
"""

import json
import random
from pathlib import Path

from PIL import Image

from samples.images import BACKGROUNDS, COLOURS, CORNERS, draw

CONVERSATIONS = 256


def write(folder: Path) -> None:
    rng, records = random.Random(0), []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in range(CONVERSATIONS):
        paths, turns = [], []
        for _ in range(rng.choice([1, 1, 2, 3])):
            shape, colour, background = (rng.choice(list(one)) for one in (CORNERS, COLOURS, BACKGROUNDS))
            paths.append(f"images/{number}-{len(paths)}.jpg")
            (folder / paths[-1]).write_bytes(draw(shape, colour, background, rng))
            question, answer = rng.choice([("Which colour?", colour), ("What is it?", f"a {colour} {shape}")])
            turns += [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}]
        records.append({"id": number, "image": paths if len(paths) > 1 else paths[0], "conversations": turns})
    (folder / "varied/images").mkdir(parents=True, exist_ok=True)
    for path in sorted((folder / "images").iterdir()):
        with Image.open(path) as image:
            image.resize((rng.randint(24, 160), rng.randint(24, 160))).save(
                folder / "varied/images" / path.name
            )
    for own in (folder, folder / "varied"):
        (own / "conversations.json").write_text(json.dumps(records, indent=1), encoding="utf-8")
