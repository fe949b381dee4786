"""Makes the tiny Decider checkpoints, and records what the package decider-ai answers on them.

python -m tests.support.decider_fixtures
"""

import json
import shutil
from itertools import product
from string import ascii_uppercase

from safetensors.torch import save_file

from benchmarks.random_checkpoint import write_decider
from s1rt.runtime.files.text import Json, read_json, write_json
from tests.support.bundles import CUA_BASE, VELA
from tests.support.checkpoints import INDEX, all_tensors
from tests.support.decider_cases import DECIDER, LAYOUTS, random_cases, record

_SETTINGS = {
    "plain": {
        "version": "tiny-plain",
        "release_date": "2026-01-01",
        "temperature": 1.3,
        "neutralize_none": False,
        "isolated_levels": True,
        # The published files have these keys too, and the package's `system_one` ignores them.
        "base": "none",
        "max_options": 255,
        "max_state_tokens": 32768,
        "schema_first": False,
        "schema_first_trained": True,
    },
    "chat": {"version": "tiny-chat", "layout": "chat", "temperature_by_type": {"choice": 1.5, "noul": 0.8}},
}
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
# With these, it matters where a prompt is cut into parts, and whether a mark may join the letter before it.
_ACROSS_EDGES = ("ĊĊ", ":Ċ", ".Ċ", "?Ċ", "Ġ(", "(A", "xÌ")


def write_tokenizer(folder):
    """Extend the tiny Qwen tokenizer to 255 labels. As in the real one, some pairs of capitals are none."""
    tokenizer = read_json(CUA_BASE / "tokenizer.json", Json)
    settings = read_json(CUA_BASE / "tokenizer_config.json", Json)
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    before = len(vocabulary)
    capitals = [*map("".join, product(ascii_uppercase, repeat=2))]
    for pair in (*_ACROSS_EDGES, *(pair for n, pair in enumerate(capitals[:280]) if n % 9 != 8)):
        if pair not in vocabulary:
            vocabulary[pair] = len(vocabulary)
            merges.append(list(pair))
    shift = len(vocabulary) - before
    for token in tokenizer["added_tokens"]:
        token["id"] += shift
    added = settings["added_tokens_decoder"]
    settings["added_tokens_decoder"] = {str(int(number) + shift): token for number, token in added.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False), "utf-8")
    write_json(folder / "tokenizer_config.json", settings)


def write_checkpoint(layout, seed):
    """The backbone is the tiny Vela's, so that tests trace it and compile its kernels only once."""
    folder = DECIDER / layout
    shutil.rmtree(folder, ignore_errors=True)
    config = {
        "architectures": ["Qwen3_5ForCausalLM"],
        **read_json(VELA / "config.json", Json)["backbone_config"],
    }
    write_decider(folder, config | {"tie_word_embeddings": layout == "plain"}, seed)
    write_tokenizer(folder)
    write_json(folder / "decider_config.json", _SETTINGS[layout])
    if layout == "chat":  # in one file, and with the other naming that transformers reads
        tensors = {name.replace(".language_model", ""): t.clone() for name, t in all_tensors(folder).items()}
        for path in (*folder.glob("*.safetensors"), folder / INDEX):
            path.unlink()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "chat_template.jinja").write_text(_TEMPLATE)


def main():
    (DECIDER / "cases").mkdir(exist_ok=True)
    for seed, layout in enumerate(LAYOUTS):
        write_checkpoint(layout, seed)
        recordings = (record(layout, case) for case in random_cases(seed, 40))
        lines = (json.dumps(each, separators=(",", ":")) + "\n" for each in recordings)
        (DECIDER / f"cases/{layout}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
