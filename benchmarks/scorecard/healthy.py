"""Runs that train well, and must get no finding. Even positions are for tuning, and odd ones held out."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.scorecard import pretrained
from benchmarks.scorecard.data import characters, colour_fashion, diabetes, digits, fashion, scaled, words
from benchmarks.scorecard.models import (
    Branches,
    Gated,
    LeNet,
    Recurrent,
    ResNet,
    Transformer,
    bag_of_words,
    filled,
    frozen,
    mlp,
    with_lora,
)
from benchmarks.scorecard.tasks import (
    Case,
    Gan,
    Task,
    adam,
    at,
    cosine,
    float16,
    reconstruction,
    sgd,
    squared_error,
    two_ranks,
)

LONG = (50, 25, 100)
SHORT = (2, 1, 3)

HEALTHY = (
    Case(
        "mlp, Adam, to zero loss", lambda: Task(mlp(64, 64, 64, 10), digits(), adam(3e-3)), steps=1500, intervals=LONG
    ),
    Case("mlp, SGD, long", lambda: Task(mlp(196, 64, 32, 10), fashion(), sgd(0.05)), steps=1500, intervals=LONG),
    Case("tanh mlp, fast", lambda: Task(mlp(196, 64, 10, act=nn.Tanh), scaled(fashion(), 3, -1), adam(1e-2))),
    Case("sigmoid mlp", lambda: Task(mlp(64, 32, 32, 10, act=nn.Sigmoid), digits(), adam(1e-2))),
    Case("deep mlp, default weights", lambda: Task(mlp(64, *[48] * 6, 10), digits(), adam(2e-3))),
    Case("deep mlp, BatchNorm", lambda: Task(mlp(196, *[32] * 8, 10, norm=True), fashion(), sgd(0.05))),
    Case("mlp, fast Adam", lambda: Task(mlp(196, 128, 64, 10), fashion(), adam(1e-2))),
    Case("LeNet with F.relu", lambda: Task(LeNet(), fashion(), adam(3e-3))),
    Case("LeNet, batch of one", lambda: Task(LeNet(), fashion(), batch=1)),
    Case("mlp, batch of one", lambda: Task(mlp(64, 32, 32, 10), digits(), sgd(0.02, 0), batch=1)),
    Case(
        "ResNet, zero branches, warm-up", lambda: Task(ResNet(), fashion(), sgd(0.1, decay=5e-4), cosine(30)), steps=150
    ),
    Case("ResNet, zero branches, AdamW", lambda: Task(ResNet(), fashion(), adam(5e-3, 0.05)), steps=150),
    Case("ViT, layer scale", lambda: Task(Transformer(4, gain=1e-6), fashion(), adam(3e-3), cosine(20)), steps=150),
    Case(
        "ViT, zero head",
        lambda: Task(filled(Transformer(2), "head.weight", 0), digits(), adam(3e-3), cosine(50)),
        steps=150,
    ),
    Case("GPT, warm-up and cosine", lambda: Task(Transformer(), characters(), adam(5e-3, 0.1), cosine(40), batch=8)),
    Case(
        "GPT, accumulation and clipping",
        lambda: Task(Transformer(), characters(), adam(1e-2, 0.1), cosine(20), batch=4),
        steps=150,
        trainer=lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0},
    ),
    Case("GRU", lambda: Task(Recurrent(nn.GRU), characters(), adam(1e-2), batch=8), steps=150),
    Case("LSTM", lambda: Task(Recurrent(), characters(), adam(1e-2), cosine(5), batch=8)),
    Case("GAN on digits", lambda: Gan(digits())),
    Case("GAN on Fashion-MNIST", lambda: Gan(fashion())),
    Case(
        "sparse embeddings, Adagrad",
        lambda: Task(bag_of_words(), words(), partial(torch.optim.Adagrad, lr=0.1)),
        steps=150,
    ),
    Case("sparse embeddings, SGD", lambda: Task(bag_of_words(), words(), sgd(0.5, 0)), steps=150),
    Case(
        "ViT of experts",
        lambda: Task(Transformer(4, experts=8), fashion(), adam(3e-3), batch=16),
        steps=100,
        intervals=(10, 2, 25),
    ),
    Case(
        "GPT of experts",
        lambda: Task(Transformer(experts=8), characters(), adam(3e-3), batch=4),
        steps=100,
        intervals=(10, 2, 25),
    ),
    Case(
        "pretrained ResNet-18, fine-tuned",
        lambda: Task(pretrained.resnet18(), colour_fashion(), sgd(1e-2), batch=8),
        steps=22,
        intervals=SHORT,
    ),
    Case(
        "pretrained ResNet-18, frozen",
        lambda: Task(frozen(pretrained.resnet18(), but=("fc", "layer4.1")), colour_fashion(), batch=8),
        steps=22,
        intervals=SHORT,
    ),
    Case(
        "distilgpt2, LoRA",
        lambda: Task(
            with_lora(pretrained.Distilgpt2(), ("c_attn",)), pretrained.gpt_tokens(), adam(2e-4), cosine(8), batch=1
        ),
        steps=12,
        intervals=(1,),
    ),
    Case(
        "distilgpt2, last block",
        lambda: Task(
            frozen(pretrained.Distilgpt2(), but=("model.transformer.h.5",)),
            pretrained.gpt_tokens(),
            adam(1e-5),
            batch=1,
        ),
        steps=12,
        intervals=(1,),
    ),
    Case("ConvNeXt", lambda: Task(pretrained.convnext(), digits(), adam(4e-3), cosine(20), batch=16), steps=100),
    Case(
        "BERT, unused pooler", lambda: Task(pretrained.Bert(), characters(), adam(3e-3), cosine(20), batch=8), steps=100
    ),
    Case("wide sparse ReLU", lambda: Task(filled(mlp(64, 2048, 10), "fc0.bias", -0.5), digits()), steps=150),
    Case("hard gates", lambda: Task(Gated(), digits(), adam(3e-3)), steps=150),
    Case(
        "autoencoder, sigmoid output",
        lambda: Task(mlp(64, 48, 12, 48, 64).append(nn.Sigmoid()), digits(), adam(5e-3), loss=reconstruction),
    ),
    Case("regression, large targets", lambda: Task(mlp(10, 64, 64, 1), diabetes(100), adam(2e-2), loss=squared_error)),
    Case("decay to zero, long tail", lambda: Task(mlp(64, 32, 10), digits(), sgd(0.1), lambda step, _: 0.85**step)),
    Case(
        "warm-up by epoch",
        lambda: Task(mlp(64, 32, 10), digits(), sgd(0.1), lambda step, _: max(step // 120 / 2, 1e-6)),
    ),
    Case("slow warm-up", lambda: Task(ResNet(), digits(), sgd(0.1), lambda step, _: (step / 150) ** 4), steps=150),
    Case("heads that take turns", lambda: Task(Branches(period=1), digits()), steps=200),
    Case(
        "unfrozen in mid-run",
        lambda: Task(frozen(LeNet(), but=("fc",)), fashion(), meddle=at(100, lambda task: task.requires_grad_())),
        steps=200,
    ),
    Case(
        "margin loss, satisfied",
        lambda: Task(
            mlp(64, 64, 10),
            (digits()[0][:60], digits()[1][:60]),
            adam(1e-2),
            loss=lambda out, _, y: F.multi_margin_loss(out, y),
        ),
    ),
    Case("float16 with a scaler", lambda: Task(mlp(64, 64, 64, 10), digits(), adam(3e-3)), trainer=float16(True)),
    Case(
        "bfloat16",
        lambda: Task(mlp(196, 64, 64, 10), fashion()),
        steps=150,
        trainer=lambda: {"precision": "bf16-mixed"},
    ),
    Case(
        "LBFGS",
        lambda: Task(
            mlp(64, 32, 10, act=nn.Tanh), digits(), partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"), batch=512
        ),
        steps=20,
        intervals=SHORT,
    ),
    Case("two ranks, BatchNorm", lambda: Task(ResNet(), digits()), steps=50, intervals=(5,), trainer=two_ranks),
    Case(
        "weights and gradients only",
        lambda: Task(Transformer(4), fashion(), adam(3e-3), cosine(20), batch=16),
        steps=100,
        probe={"record": ("weight", "weight_grad")},
    ),
    Case(
        "two layers only", lambda: Task(ResNet(), digits(), sgd(0.1)), steps=100, probe={"layers": "net.blocks.*.conv2"}
    ),
    Case(
        "GPT, LoRA, warm-up",
        lambda: Task(
            with_lora(Transformer(), ("query", "key", "value", "out")), characters(), adam(1e-2), cosine(80), batch=4
        ),
        steps=100,
    ),
)
