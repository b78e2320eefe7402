"""Where each data set's files and standard class split are published."""

from typing import NamedTuple

from uapml_ext.data.named.downloads import Remote

_GITHUB = "https://raw.githubusercontent.com"
_LAKE = f"{_GITHUB}/brendenlake/omniglot/master/python"
_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"
_VINYALS = (
    f"{_GITHUB}/jakesnell/prototypical-networks/c9bb4d258267c11cb6e23f0a19242d24ca98ad8a"
    "/data/omniglot/splits/vinyals"
)
_BERTINETTO = (
    f"{_GITHUB}/tristandeleu/pytorch-meta/d55d89ebd47f340180267106bde3e4b723f23762"
    "/torchmeta/datasets/assets/cifar100/cifar-fs"
)
_META_DATASET = (
    f"{_GITHUB}/google-research/meta-dataset/167609505780a3dc604f50206253d65839093be9"
    "/meta_dataset/dataset_conversion/splits"
)
QUICKDRAW = "https://storage.googleapis.com/quickdraw_dataset/full/numpy_bitmap"


class Published(NamedTuple):
    files: tuple[Remote, ...]
    split: tuple[Remote, ...]  # one for each of train, val and test, or one for all three
    inside: str = ""  # where torchvision keeps the files, under its root


PUBLISHED = {
    "omniglot": Published(
        (
            Remote(f"{_LAKE}/images_background.zip", "md5:68d2efa1b9178cc56df9314c21c6e718"),
            Remote(f"{_LAKE}/images_evaluation.zip", "md5:6b91aef0f799c5bb55b94e3f2daec811"),
        ),
        (
            Remote(
                f"{_VINYALS}/train.txt",
                "sha256:984522c194c30fb678ce53304a160a42faf5403ad4f9a67010f32dd3a35738e0",
            ),
            Remote(
                f"{_VINYALS}/val.txt",
                "sha256:11f99e54faee3e26f53d3231c1cceac5bf7b8730e9be31cb6dab256551dc0c1a",
            ),
            Remote(
                f"{_VINYALS}/test.txt",
                "sha256:845264cc5c156180828ccf17915668b17ee21424d0170df6e7d81676aa5d1204",
            ),
        ),
        "omniglot-py",
    ),
    "cifar-fs": Published(
        (
            Remote(
                "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
                "md5:eb9058c3a382ffc7106e4002c42a8d85",
            ),
        ),
        (
            Remote(
                f"{_BERTINETTO}/train.json",
                "sha256:e0feef3aef13fc7320d5deef5ae77d91edd28041d9a173939ec48cea68135ef0",
            ),
            Remote(
                f"{_BERTINETTO}/val.json",
                "sha256:d9d6e267b5dad5c2267ff7dd98ebb18bb016f7929b56839422bb34fb53bcb3ef",
            ),
            Remote(
                f"{_BERTINETTO}/test.json",
                "sha256:e199c74ef4f014ea3f74da1b6cf74795d32747183426c2a7e6ee4308d3bf47e3",
            ),
        ),
    ),
    "aircraft": Published(
        (Remote(f"{_OXFORD}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz", None),),
        (
            Remote(
                f"{_META_DATASET}/aircraft_splits.json",
                "sha256:cf646d22e213a25ff52da4b4f33ca0145a9c09232ac1ee73fbe14aa3c68eb7e6",
            ),
        ),
    ),
    "flowers": Published(
        (
            Remote(f"{_OXFORD}/flowers/102/102flowers.tgz", "md5:52808999861908f626f3c1f4e79d11fa"),
            Remote(
                f"{_OXFORD}/flowers/102/imagelabels.mat", "md5:e0620be6f572b9609742df49c70aed4d"
            ),
            Remote(f"{_OXFORD}/flowers/102/setid.mat", "md5:a5357ecc9cb78c4bef273ce3793fc85c"),
        ),
        (
            Remote(
                f"{_META_DATASET}/vgg_flower_splits.json",
                "sha256:174a8ab32173ab6c02897012f82e2142c5674d061c77f4ce2de9e2f8c9c6948e",
            ),
        ),
        "flowers-102",
    ),
    "dtd": Published(
        (
            Remote(
                f"{_OXFORD}/dtd/download/dtd-r1.0.1.tar.gz", "md5:fff73e5086ae6bdbea199a49dfb8a4c1"
            ),
        ),
        (
            Remote(
                f"{_META_DATASET}/dtd_splits.json",
                "sha256:c5d97a9ad93ab773e184385dee0404d09195345a49933e702c532cfa228b620f",
            ),
        ),
        "dtd",
    ),
    "quickdraw": Published(
        (),
        (
            Remote(
                f"{_META_DATASET}/quickdraw_splits.json",
                "sha256:b3c3a874b051d7cd8231d46371073fb580060075c42ce1b9891a6b532c89eeec",
            ),
        ),
    ),
}
