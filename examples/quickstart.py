"""Train a small detector on generated shapes. It needs no download and no GPU."""

import random

import torch
from PIL import Image, ImageDraw
from small_detector import TENSORBOARD, SmallDetector, argument_parser, loader, make_trainer
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from lightning_detmap import MeanAPCallback

CLASS_NAMES = ["circle", "square", "triangle"]
SIZE = 128


def draw_shapes(seed: int) -> tuple[Tensor, dict[str, Tensor]]:
    rng = random.Random(seed)
    image = Image.new("RGB", (SIZE, SIZE), tuple(rng.choices(range(90), k=3)))
    pen, boxes, labels = ImageDraw.Draw(image), [], []
    for _ in range(rng.randint(1, 4)):
        width, height = rng.randint(18, 48), rng.randint(18, 48)
        x, y = rng.randint(0, SIZE - width), rng.randint(0, SIZE - height)
        right, bottom = x + width - 1, y + height - 1
        label, colour = rng.randrange(3), tuple(rng.choices(range(110, 256), k=3))
        if label == 2:
            pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], colour)
        else:
            (pen.rectangle if label else pen.ellipse)([x, y, right, bottom], colour)
        boxes.append([x, y, x + width, y + height])
        labels.append(label)
    return to_tensor(image), {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}


def main() -> None:
    parser = argument_parser(__doc__, epochs=10)
    parser.add_argument("--images", type=int, default=1000, help="to train on")
    args = parser.parse_args()
    held_out = args.images // 5
    shapes = [draw_shapes(seed) for seed in range(args.images + 2 * held_out)]
    val, test, train = shapes[:held_out], shapes[held_out : 2 * held_out], shapes[2 * held_out :]

    callback = MeanAPCallback(class_names=CLASS_NAMES)
    trainer = make_trainer(args, callback)
    model = SmallDetector(len(CLASS_NAMES), SIZE)
    trainer.fit(model, loader(train, shuffle=True), loader(val))
    [scores] = trainer.test(model, loader(test), ckpt_path="best", verbose=False)

    trainer.print(f"\nBest checkpoint: {callback.best_model_path}")
    trainer.print(f"Test fitness {scores['test/fitness']:.3f}, mAP@0.5 {scores['test/map_50']:.3f}")
    trainer.print(f"See the curves:  {TENSORBOARD} --logdir {args.out}")


if __name__ == "__main__":
    main()
