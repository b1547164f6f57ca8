"""What `--head attention` and `--head transducer` have in common."""

from torch import Tensor, nn


class Decoder(nn.Module):
    blocks: nn.ModuleList  # whose matrices Muon steps
    embedding: nn.Embedding  # this and the next have a row for each token
    head: nn.Linear

    def losses(
        self, encoded: Tensor, lengths: Tensor, tokens: Tensor, token_lengths: Tensor
    ) -> Tensor:
        """(B,): minus the log-probability of each row's tokens."""
        raise NotImplementedError
