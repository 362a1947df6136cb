"""Embeds sentences with pretrained all-MiniLM-L6-v2, pooling only the tokens that are not padding.

The model is downloaded from huggingface.co on the first run.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCHES = [
    ["The cat sat on the mat.", "A kitten is resting on a rug.", "Interest rates rose again this quarter."],
    [
        "How do I reset my password?",
        "The train to the coast leaves from the second platform at a quarter past nine.",
        "I cannot log in to my account.",
        "Yes.",
    ],
]


class SentenceEmbedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        sentence, position = torch.nonzero(attention_mask, as_tuple=True)
        sums = states.new_zeros(len(states), states.shape[-1]).index_add(
            0, sentence, states[sentence, position]
        )
        return F.normalize(sums / attention_mask.sum(1, keepdim=True), dim=1)


@torch.no_grad()
def main():
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), SentenceEmbedder().eval()
    fast = torch.compile(
        model, backend="latebind", dynamic=True, fullgraph=True, options={"fallback": "error"}
    )
    for sentences in BATCHES:
        tokens = tokenizer(sentences, padding=True, return_tensors="pt")
        args = tokens["input_ids"], tokens["attention_mask"]
        embeddings, expected = fast(*args), model(*args)
        torch.testing.assert_close(embeddings, expected, rtol=1e-4, atol=1e-5)
        similarity, closest = (embeddings[1:] @ embeddings[0]).max(0)
        print(f"{sentences[0]!r} is closest to {sentences[closest + 1]!r} ({similarity:.2f})")
        print(f"  largest difference from eager: {(embeddings - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
