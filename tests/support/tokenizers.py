"""Shows how much work a tokenizer is given."""


class Counting:
    """A tokenizer that counts the characters it encodes, and the most in one call."""

    def __init__(self, tokenizer):
        self.tokenizer, self.characters, self.longest = tokenizer, 0, 0

    def __getattr__(self, name):
        method = getattr(self.tokenizer, name)

        def counted(texts, **options):
            self.characters += sum(map(len, texts))
            self.longest = max(self.longest, sum(map(len, texts)))
            return method(texts, **options)

        return counted if name.startswith("encode_batch") else method
