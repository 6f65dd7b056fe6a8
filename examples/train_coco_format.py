"""Train on a folder with train.json, val.json and images/, in COCO's format."""

from pathlib import Path

import pytorch_lightning as pl
from coco_folder import CocoFolder, read_annotations
from ema import Ema
from small_detector import TENSORBOARD, SmallDetector, argument_parser, loader, make_trainer
from torch.utils.data import SubsetRandomSampler

from lightning_detmap import MeanAPCallback, MeanAPMonitor


def main() -> None:
    parser = argument_parser(__doc__, epochs=15)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", default="train.json", help="within the folder")
    parser.add_argument("--val", default="val.json")
    parser.add_argument("--train-images", default="images")
    parser.add_argument("--val-images", default="images")
    parser.add_argument("--image-size", type=int, default=256, help="longer side inside the model")
    parser.add_argument("--ema", type=float, help="validate an average of the weights: its decay")
    parser.add_argument(
        "--val-size", type=int, help="validate on this many images, in random order"
    )
    args = parser.parse_args()
    train, val = (read_annotations(args.folder / name) for name in (args.train, args.val))
    names = {row["id"]: row["name"] for row in train["categories"] + val["categories"]}
    label_of = {category: label for label, category in enumerate(names)}
    train_set = CocoFolder(train, args.folder / args.train_images, label_of, train=True)
    val_set = CocoFolder(val, args.folder / args.val_images, label_of)

    callback = MeanAPCallback(class_names=list(names.values()))
    trainer = make_trainer(args, callback, *([Ema(args.ema)] if args.ema else []))
    subset = range(len(val_set))[: args.val_size]
    val_loader = loader(val_set, sampler=SubsetRandomSampler(subset) if args.val_size else None)
    model = SmallDetector(len(names), args.image_size)
    trainer.fit(model, loader(train_set, shuffle=True), val_loader)
    if not trainer.is_global_zero:
        return

    # The file alone gives the same score: on one device, and without the EMA.
    best = SmallDetector.load_from_checkpoint(callback.best_model_path)
    alone = pl.Trainer(
        accelerator=trainer.accelerator,
        devices=1,
        callbacks=[MeanAPMonitor(class_names=callback.class_names)],
        logger=False,
    )
    [scores] = alone.validate(best, val_loader, verbose=False)

    trainer.print(f"\nBest checkpoint: {callback.best_model_path}")
    trainer.print(f"Fitness when saved {callback.best_model_score:.6f}")
    trainer.print(
        f"Fitness reloaded   {scores['val/fitness']:.6f}, mAP@0.5 {scores['val/map_50']:.3f}"
    )
    trainer.print(f"See the curves:  {TENSORBOARD} --logdir {args.out}")


if __name__ == "__main__":
    main()
