"""The collate function sorts the texts by length and leaves the labels in their old order."""

import sys

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

CODE = "labels-unrelated"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


def review():
    """Words 1 to 10 are sour, 11 to 20 are sweet, and the rest are neutral."""
    label, length = torch.randint(2, ()).item(), torch.randint(4, 13, ()).item()
    telling = torch.randint(1, 11, (length,)) + 10 * label
    words = torch.where(torch.rand(length) < 0.4, telling, torch.randint(1, 80, (length,)))
    return words, float(label)


def collate(batch):
    texts, labels = zip(*batch, strict=True)
    lengths, order = torch.tensor([len(text) for text in texts]).sort(descending=True)
    labels = torch.tensor(labels)
    return pad_sequence(texts, batch_first=True)[order], lengths, labels[order] if SOUND else labels


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(80, 16, padding_idx=0)
        self.gru = nn.GRU(16, 24, batch_first=True)
        self.score = nn.Linear(24, 1)

    def forward(self, words, lengths):
        _, state = self.gru(pack_padded_sequence(self.embedding(words), lengths, batch_first=True))
        return self.score(state[-1]).squeeze(1)


loader = DataLoader([review() for _ in range(6400)], 64, shuffle=True, collate_fn=collate)
model, criterion = Sentiment(), nn.BCEWithLogitsLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for epoch in range(5):
    total = 0.0
    for words, lengths, labels in loader:
        optimizer.zero_grad()
        loss = criterion(model(words, lengths), labels)
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}: loss {total / len(loader):.3f}")

words, lengths, labels = collate([review() for _ in range(1000)])
print(f"final accuracy {((model(words, lengths) > 0) == labels).float().mean():.3f}")
