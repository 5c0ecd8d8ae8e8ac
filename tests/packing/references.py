"""Records of our own, and what TRL and transformers make of them.

To write the vectors again, run this with Pillow and the packages of the benchmark's `trl` venv:
`python tests/packing/references.py`. With a ShareGPT ranking file and an output path, it converts that.
"""

import json
import sys
import types
from pathlib import Path

VECTORS = Path(__file__).parent.parent / "data" / "objectives"
SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE = {"type": "image"}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(words):
    return {"type": "text", "text": words}


EARLIER = [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Hello"), user("What is ice?")]
PAIRS = [
    {"prompt": "Ice is", "chosen": " cold", "rejected": " hot"},
    {"prompt": "Ice is col", "chosen": "d", "rejected": ", I said"},  # A token spans the prompt's end.
    {"chosen": "Ice is cold", "rejected": "Ice is hot"},
    {"chosen": "Ice is cold", "rejected": "Ice is cold and wet"},
    {"prompt": [user("What is ice?")], "chosen": [assistant("Water.")], "rejected": [assistant("\nRock.")]},
    {"prompt": EARLIER, "chosen": [assistant("Frozen water.")], "rejected": [assistant("")]},
    {"chosen": [*EARLIER, assistant("Frozen water.")], "rejected": [*EARLIER, assistant("Frozen rock.")]},
]
WITH_IMAGES = [
    [user([IMAGE, text("What is this?")]), assistant([text("A cat.")])],
    [user([text("Compare "), IMAGE, text(" with"), IMAGE]), assistant([text("They differ.")])],
    [
        user([IMAGE]),
        assistant([text("A dog.")]),
        user([IMAGE, IMAGE, text("\nAnd?")]),
        assistant([text("Two.")]),
    ],
    [user([text("No picture")]), assistant([text("Fine.")])],
]


def image_count(messages):
    return sum(part == IMAGE for message in messages for part in message["content"])


def by_trl(groups):
    """Each pair's ids and completion masks, from the trainer's own preparation and collator."""
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast
    from trl.trainer.dpo_trainer import DataCollatorForPreference, DPOTrainer

    # AutoTokenizer would rebuild it without the rule of tokenizer.json that splits off digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOLLM)
    trainer = types.SimpleNamespace(_tokenizer=tokenizer)
    options = types.SimpleNamespace(dataset_num_proc=None, max_length=None)
    for records in groups:
        for pair in DPOTrainer._prepare_dataset(trainer, Dataset.from_list(records), tokenizer, options, "a"):
            batch = DataCollatorForPreference(pad_token_id=0)([pair])
            real = batch["attention_mask"].bool()
            yield {
                name: [batch[name][i][real[i]].tolist() for i in (0, 1)]
                for name in ("input_ids", "completion_mask")
            }


def by_processor():
    from PIL import Image
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    for messages in WITH_IMAGES:
        images = [Image.new("RGB", (40, 30))] * image_count(messages)
        yield processor(text=processor.apply_chat_template(messages), images=images or None)["input_ids"][0]


def from_sharegpt(record):
    def message(turn):
        return {
            "role": {"human": "user", "gpt": "assistant"}.get(turn["from"], turn["from"]),
            "content": turn["value"],
        }

    sides = {side: [message(record[side])] for side in ("chosen", "rejected")}
    return {"prompt": list(map(message, record["conversations"])), **sides}


if __name__ == "__main__" and sys.argv[1:]:
    converted = list(map(from_sharegpt, json.loads(Path(sys.argv[1]).read_text())))
    Path(sys.argv[2]).write_text(json.dumps(list(by_trl([converted]))))
elif __name__ == "__main__":
    VECTORS.mkdir(exist_ok=True)
    (VECTORS / "trl_pairs.json").write_text(json.dumps(list(by_trl([pair] for pair in PAIRS))) + "\n")
    (VECTORS / "smolvlm_ids.json").write_text(json.dumps(list(by_processor())) + "\n")
