"""Draw the feature maps of a pretrained ResNet-18 for a photograph.

python examples/feature_maps.py [PHOTOGRAPH]

The weights come from the Hugging Face hub. The default photograph ships with scikit-learn: a flower, by danielbuechele
on Flickr, under CC BY 2.0.
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from lightning_probe import capture, draw_features, draw_kernels, layer_table

LAYERS = ["conv1", "layer?"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw a pretrained ResNet-18's feature maps.")
    parser.add_argument("photograph", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/feature_maps"))
    options = parser.parse_args()
    if options.photograph:
        photograph = ImageOps.exif_transpose(Image.open(options.photograph)).convert("RGB")
    else:
        photograph = Image.fromarray(load_sample_image("flower.jpg"))

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    batch = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photograph)[None]
    print(layer_table(model, LAYERS, example=batch))

    with capture(model, LAYERS) as seen, torch.no_grad():
        model(batch)

    options.out.mkdir(parents=True, exist_ok=True)
    draw_kernels(model.conv1.weight).save(options.out / "kernels.png")
    for name, features in seen.items():
        draw_features(features).save(options.out / f"{name}.png")
    print(f"\nThe pictures are in {options.out}.")


if __name__ == "__main__":
    main()
