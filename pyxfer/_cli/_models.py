"""The shapes of well-known models' KV caches, with 16-bit values."""

from typing import NamedTuple


class Model(NamedTuple):
    buffers: int  # a K and a V for each layer, or one latent buffer
    heads: int  # KV heads, which tensor parallelism divides among the ranks
    head_bytes: int  # for one token

    def token_bytes(self, ranks: int) -> int:
        """What one token takes in one buffer on one rank."""
        if self.heads % ranks and ranks % self.heads:
            raise ValueError(f"{ranks} ranks cannot share {self.heads} KV heads evenly")
        return max(self.heads // ranks, 1) * self.head_bytes


MODELS = {
    "llama-3-8b": Model(buffers=64, heads=8, head_bytes=256),
    "llama-3-70b": Model(buffers=160, heads=8, head_bytes=256),
    "deepseek-v3": Model(buffers=61, heads=1, head_bytes=1152),
}
