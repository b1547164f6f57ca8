"""Small random models with a decoder and its tokens, saved as transformers saves the real ones."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers

TDT_PIECES = ["<unk>", "<pad>", "▁", "▁да", "д", "а", "▁R", "R", ".", ",", "▁o", "on", "▁on"]
TDT_PIECES += [*"abcdefghijklmnopqrstuvwxyz'"]
WHISPER_SPECIALS = "endoftext startoftranscript en fr ml translate transcribe notimestamps".split()
WHISPER_SECONDS = 5


def _tdt():
    size = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    size |= {"intermediate_size": 24, "subsampling_conv_channels": 4, "num_mel_bins": 128}
    size |= {"attention_bias": False, "convolution_bias": False, "scale_input": False}
    blank = len(TDT_PIECES)
    config = transformers.ParakeetTDTConfig(
        vocab_size=blank + 1, blank_token_id=blank, pad_token_id=1, decoder_hidden_size=16,
        encoder_config=size,
    )  # fmt: skip
    model = transformers.ParakeetForTDT(config)
    model.generation_config.decoder_start_token_id = blank
    model.generation_config.suppress_tokens = list(range(blank + 1, blank + 6))
    merges = [("▁", "R"), ("▁", "o"), ("o", "n"), ("▁o", "n")]
    vocabulary = {piece: token for token, piece in enumerate(TDT_PIECES)}
    tokens = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>"))
    tokens.pre_tokenizer, tokens.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokens.add_special_tokens(["<unk>", "<pad>", "<blank>"])
    return model, transformers.ParakeetFeatureExtractor(128), tokens


def _whisper():
    """With 128 mels, and fewer layers in the decoder than in the encoder, as large-v3-turbo has.

    Its tokens are bytes. Like the real one it may not begin with a space, nor write some marks.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = tokenizers.Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokens.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens.decoder = decoders.ByteLevel()
    tokens.add_special_tokens([f"<|{name}|>" for name in WHISPER_SPECIALS])
    ids = {name: tokens.token_to_id(f"<|{name}|>") for name in WHISPER_SPECIALS}
    marks = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], ids["endoftext"])
    marks["decoder_start_token_id"] = ids["startoftranscript"]
    config = transformers.WhisperConfig(
        d_model=16, encoder_layers=3, decoder_layers=2, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=24, decoder_ffn_dim=24, num_mel_bins=128,
        max_source_positions=50 * WHISPER_SECONDS, max_target_positions=64,
        vocab_size=tokens.get_vocab_size(), **marks,
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True, no_timestamps_token_id=ids["notimestamps"], max_length=64,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "fr", "ml")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        suppress_tokens=[*tokens.encode("#(.").ids, *list(ids.values())[1:]],
        begin_suppress_tokens=[*tokens.encode(" ").ids, ids["endoftext"]],
        forced_decoder_ids=[[1, None], [2, ids["transcribe"]]], **marks,
    )  # fmt: skip
    return model, transformers.WhisperFeatureExtractor(128, chunk_length=WHISPER_SECONDS), tokens


def saved_with_decoder(folder, family):
    """The model, its feature extractor and its tokenizer. `family` is tdt or whisper."""
    torch.manual_seed(0)
    model, extractor, tokens = _tdt() if family == "tdt" else _whisper()
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight += 0.3 * (torch.rand_like if "running_var" in name else torch.randn_like)(weight)
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    tokens.save(str(folder / "tokenizer.json"))
    (folder / "README.md").write_text("---\nlicense: cc0-1.0\n---\n")
    return model.eval(), extractor, tokens


def saved_w2v_bert(folder, with_head=False, **options):
    """The model and its feature extractor."""
    torch.manual_seed(0)
    letters = ["|", *"abcdefghijklmnopqrstuvwxyz'", "[UNK]", "[PAD]"]
    config = transformers.Wav2Vec2BertConfig(
        hidden_size=16, output_hidden_size=16, num_hidden_layers=4, num_attention_heads=2,
        intermediate_size=24, conv_depthwise_kernel_size=5, left_max_position_embeddings=6,
        right_max_position_embeddings=2, vocab_size=len(letters), pad_token_id=len(letters) - 1,
        **options,
    )  # fmt: skip
    kind = transformers.Wav2Vec2BertForCTC if with_head else transformers.Wav2Vec2BertModel
    model, extractor = kind(config), transformers.SeamlessM4TFeatureExtractor()
    for weight in model.state_dict().values():
        weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    if with_head:
        (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(letters)}))
    return model.eval(), extractor


def transformers_tokens(model, extractor, wave, **options):
    """By its own greedy search, without the prompt, the blanks and the end."""
    inputs = extractor(wave.numpy(), sampling_rate=16000, return_tensors="pt")
    found = model.generate(**inputs, **options)
    silent = getattr(model.config, "blank_token_id", None), model.generation_config.eos_token_id
    return [x for x in getattr(found, "sequences", found)[0].tolist() if x not in silent]
