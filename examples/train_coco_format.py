"""Train on a folder with train.json, val.json and images/, in COCO's format."""

from pathlib import Path

from coco_folder import CocoFolder, read_annotations
from small_detector import TENSORBOARD, SmallDetector, argument_parser, loader, make_trainer

from lightning_detmap import MeanAPCallback


def main() -> None:
    parser = argument_parser(__doc__, epochs=15)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", default="train.json", help="within the folder")
    parser.add_argument("--val", default="val.json")
    parser.add_argument("--train-images", default="images")
    parser.add_argument("--val-images", default="images")
    parser.add_argument("--image-size", type=int, default=256, help="longer side inside the model")
    args = parser.parse_args()
    train, val = (read_annotations(args.folder / name) for name in (args.train, args.val))
    names = {row["id"]: row["name"] for row in train["categories"] + val["categories"]}
    label_of = {category: label for label, category in enumerate(names)}
    train_set = CocoFolder(train, args.folder / args.train_images, label_of, train=True)
    val_set = CocoFolder(val, args.folder / args.val_images, label_of)

    callback = MeanAPCallback(class_names=list(names.values()))
    trainer = make_trainer(args, callback)
    model = SmallDetector(len(names), args.image_size)
    trainer.fit(model, loader(train_set, shuffle=True), loader(val_set))
    [scores] = trainer.validate(model, loader(val_set), ckpt_path="best", verbose=False)

    trainer.print(f"\nBest checkpoint: {callback.best_model_path}")
    trainer.print(f"Fitness when saved {callback.best_model_score:.6f}")
    trainer.print(
        f"Fitness reloaded   {scores['val/fitness']:.6f}, mAP@0.5 {scores['val/map_50']:.3f}"
    )
    trainer.print(f"See the curves:  {TENSORBOARD} --logdir {args.out}")


if __name__ == "__main__":
    main()
