"""The files that a Whisper folder may lack, made from those that it has."""

import re
from typing import Any

from console import UserError
from extras.decoders.vocabulary import described, vocabulary
from extras.decoders.whisper import MULTILINGUAL_TOKENS
from extras.pretrained import hub

_FROM_CONFIG = (
    "bos_token_id eos_token_id pad_token_id decoder_start_token_id suppress_tokens "
    "begin_suppress_tokens"
).split()


def tokenizer_json(source: str) -> str:
    """From vocab.json, merges.txt and added_tokens.json, as most fine-tuned folders have."""
    import tokenizers

    pieces, merges = hub.find(source, "vocab.json"), hub.find(source, "merges.txt")
    if not (pieces and merges):
        return "{}"
    try:
        made = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(pieces), str(merges)))
        made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = tokenizers.decoders.ByteLevel()
        added = hub.settings(source, "added_tokens.json")
        made.add_special_tokens(["<|endoftext|>", *sorted(added, key=added.__getitem__)])
        is_whole = added and all(made.token_to_id(name) == x for name, x in added.items())
    except Exception:  # the library has no error of its own
        is_whole = False
    if not is_whole:
        raise UserError(
            f"the vocab.json, merges.txt and added_tokens.json of {source} do not fit together. "
            "Copy in the tokenizer.json of the model that it was made from."
        )
    return made.to_str()


def generation_config(layout: dict[str, Any]) -> dict[str, Any]:
    """Its own, with all that transformers' `generate` needs."""
    config, ids = described(layout), vocabulary(layout).ids
    own = described(layout, "generation_config.json")
    made = {name: config[name] for name in _FROM_CONFIG if config.get(name) is not None}
    made |= {
        "max_length": config["max_target_positions"], "max_initial_timestamp_index": 50,
        "is_multilingual": own.get("is_multilingual", config["vocab_size"] >= MULTILINGUAL_TOKENS),
        "no_timestamps_token_id": ids.get("<|notimestamps|>"),
        "prev_sot_token_id": ids.get("<|startofprev|>"),
    }  # fmt: skip
    if made["is_multilingual"]:
        made["lang_to_id"] = {x: ids[x] for x in ids if re.fullmatch(r"<\|[a-z]{2,3}\|>", x)}
        made["task_to_id"] = {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
    # With that mark, transformers would make the file anew from config.json.
    return made | {name: x for name, x in own.items() if name != "_from_model_config"}
