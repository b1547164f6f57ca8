"""A second head's opinion of the texts that CTC's search has found.

It only chooses among whole texts, so it cannot loop or stop early.
"""

import torch
from torch.nn.utils.rnn import pad_sequence

from extras.heads.decoder import Decoder
from model import Heard, ctc_losses
from text import BLANK


@torch.inference_mode()
def rescore(decoder: Decoder, heard: Heard, row: int, candidates: list[list[int]]) -> list[float]:
    """The joint log-probability of each of one row's candidates, as one batch."""
    lengths = heard.lengths[row].repeat(len(candidates))
    log_probs, encoded = (
        x[row, : lengths[0]].expand(len(candidates), -1, -1)
        for x in (heard.log_probs, heard.encoded)
    )
    tokens = pad_sequence([torch.tensor([*each, BLANK]) for each in candidates], batch_first=True)
    targets = tokens.to(encoded.device), torch.tensor([len(each) for each in candidates])
    ctc, own = ctc_losses(log_probs, lengths, *targets), decoder.losses(encoded, lengths, *targets)
    return (-(ctc + own) / 2).tolist()  # weighted as in training
