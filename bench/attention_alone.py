"""The attention decoder's WER with no help from CTC, to show that it is no dead head.

python bench/attention_alone.py RUN MANIFEST
"""

import sys

import torch
from common import ROOT

import audio
import checkpoint
from corpus.index import open_index
from decode import Scores, count_errors


def main(run: str, manifest: str) -> None:
    sys.path.append(str(ROOT / "tests"))
    from test_heads import greedy_attention

    model, tokenizer, *_ = checkpoint.trained(run, torch.device("cpu"))
    references, said = [], []
    for row in open_index([manifest]):
        wave = audio.read(row.clip)
        heard = model.hear(wave[None], torch.tensor([len(wave)]))
        references.append(tokenizer.normalize(row.text))
        said.append(tokenizer.decode(greedy_attention(model.decoder, heard)))
    print(Scores(count_errors(references, said)).rates(cer_first=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
