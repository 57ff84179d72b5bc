"""Models from timm and transformers, imported only when a case needs them."""

import torch
from torch import Tensor, nn

from benchmarks.scorecard.data import PROSE, Data, next_tokens

GPT = "distilbert/distilgpt2"


def resnet18() -> nn.Module:
    """ImageNet weights under a new head."""
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


def convnext() -> nn.Module:
    """A small new ConvNeXt, whose branches start scaled by 1e-6."""
    from timm.models.convnext import ConvNeXt

    return ConvNeXt(in_chans=1, num_classes=10, depths=(1, 1, 1, 1), dims=(16,) * 4, patch_size=1, kernel_sizes=3)


class Distilgpt2(nn.Module):
    """Pretrained, with massive activations, sharp heads and logits that are all negative."""

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(GPT).train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def gpt_tokens() -> Data:
    """The text in that model's vocabulary."""
    from transformers import AutoTokenizer

    return next_tokens(torch.tensor(AutoTokenizer.from_pretrained(GPT)(PROSE[:4000]).input_ids), 16)


class Bert(nn.Module):
    """A small new BERT that labels tokens, so its pooler is unused and its token type constant."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
        self.bert, self.head = BertModel(BertConfig.from_dict({"vocab_size": 128, **sizes})), nn.Linear(32, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.bert(tokens).last_hidden_state)
