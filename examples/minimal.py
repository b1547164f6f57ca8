"""A whole trainer from the parts alone: no flags, no ranks, no checkpoints.

    python examples/minimal.py TRAIN.jsonl VALID.jsonl

`python train.py` leaves two such manifests in runs/demo/synthetic-speech. `train.py` is this same
program, with DDP, mixed precision and all that keeps a long run safe.
"""

import sys
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # where the parts are

import torch
from torch.utils.data import DataLoader

import augment
import data
import decode
import manifest
from model import Encoder, Model
from text import Tokenizer

EPOCHS = 6
BATCH_SECONDS = 12
PEAK_LR = 5e-3


def evaluate(model: Model, tokenizer: Tokenizer, valid: manifest.Selection) -> decode.Errors:
    """Transcribe each utterance by greedy search, and count the errors."""
    model.eval()
    references, hypotheses = [], []
    for row in valid:
        batch = data.collate([data.load_utterance(row, tokenizer)])
        output = model.infer(batch.waves, batch.sample_lengths)
        [tokens] = decode.greedy(output.log_probs, output.lengths)
        references.append(tokenizer.normalize(row.text))
        hypotheses.append(tokenizer.decode(tokens))
    return decode.count_errors(references, hypotheses)


def main(train_manifest: str, valid_manifest: str) -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, valid = manifest.load(train_manifest), manifest.load(valid_manifest)
    tokenizer = data.new_tokenizer(train)  # characters
    encoder = Encoder("conformer", layers=2, width=64, subsampling=4)
    model = Model(encoder, vocab_size=len(tokenizer)).to(device)

    # The sampler groups utterances of like length, and the dataset reads a whole batch at a time.
    sampler = data.BucketSampler(train, BATCH_SECONDS, augment.parse(["speed", "specaugment"]))
    sampler.ramp_epochs = EPOCHS  # for an effect that grows, such as "noise[p=0:0.5]"
    dataset = data.TrainingSet(sampler, tokenizer, encoder.framing)
    loader = DataLoader(dataset, sampler=sampler.batches(), batch_size=None)

    steps = sampler.total_steps(EPOCHS)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LR, total_steps=steps)

    for step, batch in enumerate(islice(loader, steps), 1):
        for problem in filter(None, batch.problems):
            print(f"skipped an utterance that {problem}")
        batch = batch.to(device)
        targets = batch.tokens, batch.token_lengths
        _, losses = model(batch.waves, batch.sample_lengths, *targets, batch.augment)
        # One CTC loss for each utterance. Those that only pad the batch have a weight of 0.
        loss = (losses["ctc"] * batch.weights).sum() / batch.global_batch.seconds

        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}")

    print(f"WER {evaluate(model, tokenizer, valid).wer:.2%}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
