from torch import nn


class Model(nn.Module):
    def __init__(self, vocab, reads_input=True, copy=False):
        super().__init__()
        self.embedding, self.output = nn.Embedding(vocab, 8), nn.Linear(8, vocab)
        self.gain = float(reads_input or copy)

    def forward(self, tokens):
        return self.output(self.gain * self.embedding(tokens))
