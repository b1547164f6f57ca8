"""Public corpora: download, check, unpack and write manifests. A part is done only once."""

import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import audio
import console
import manifest
import outputs
from console import UserError, nearest, say
from extras.corpus import convert
from manifest import Row

_URLS = {
    "an4": "https://dldata-public.s3.us-east-2.amazonaws.com",
    "mini-librispeech": "https://www.openslr.org/resources/31",
    "librispeech": "https://www.openslr.org/resources/12",
}
CHECKSUMS = {  # of each PART.tar.gz
    # CMU gives no checksum. This one is a third party's record of the copy that NeMo uses.
    "an4": {
        "an4_sphere": "sha256:a0525579493735d32b60fb6fa5975dd0eaacde087b0a4eeb7f13b7ef33077b12",
    },
    "mini-librispeech": {
        "dev-clean-2": "md5:6d7ab67ac6a1d2c993d050e16d61080d",
        "train-clean-5": "md5:5df7d4e78065366204ca6845bb08f490",
    },
    "librispeech": {
        "dev-clean": "md5:42e2234ba48799c1f50f24a7926300a1",
        "dev-other": "md5:c8d0bcc9cca99d4f8b62fcc847357931",
        "test-clean": "md5:32fa31d27d2e1cad72775fee3f4849a9",
        "test-other": "md5:fb5a50374b501bb3bac4815ee91d3135",
        "train-clean-100": "md5:2a93770f6d5c6c964bc36631d331a522",
        "train-clean-360": "md5:c0e676e450a7ff2f54aeade5171606fa",
        "train-other-500": "md5:d1a0fd59409feb2c614ce4d30c387708",
    },
}


def _fetch(url: str, archive: Path, checksum: str, may_download: bool) -> None:
    """Unless it is there already, with this checksum."""
    import pooch

    def refuse(*_: object) -> None:
        raise UserError(f"{archive} is missing, or is not the file with the checksum {checksum}.")

    downloader = pooch.HTTPDownloader(progressbar=True) if may_download else refuse
    try:
        with console.filling(archive):
            pooch.retrieve(url, checksum, archive.name, archive.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{url} could not be downloaded ({error}). Run this again, or give a mirror's --url, "
            f"or put the archive at {archive}."
        ) from None


def _unpack(archive: Path, folder: Path) -> None:
    say(f"unpacking {archive}")
    try:
        with console.filling(folder), tarfile.open(archive) as tar:
            # Nothing outside the folder, and no devices. Before Python 3.11.4 there is no such
            # filter, and the checksum alone vouches for the archive.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(folder)
    except tarfile.TarError as error:
        raise UserError(f"{archive} was not unpacked: {error}. Get it anew.") from None


def _an4(folder: Path, split: str) -> Iterator[Row]:
    source = folder / "an4" / "etc" / f"an4_{split}.transcription"
    sounds = {path.stem: path for path in (folder / "an4" / "wav").rglob("*.sph")}
    for number, line in console.lines(source):
        if match := re.fullmatch(r"(.*)\((\S+)\)\s*", re.sub("</?s>", "", line)):
            path = sounds.get(match[2], folder / "an4" / "wav" / match[2])
            yield Row(str(source), number, str(path), match[1].strip(), speaker=path.parent.name)


def _record(row: Row, folder: Path) -> dict[str, Any]:
    try:
        duration = audio.measure(row.clip)
    except audio.BadAudio as error:
        raise UserError(f"{row.named(str(error))}. Run this again to unpack it anew.") from None
    path = Path(row.path).relative_to(folder).as_posix()
    return row._replace(path=path, duration=duration, text=row.text.lower()).fields()


def download(
    name: str, folder: Path, parts: list[str] | None, url: str | None, archives: Path | None,
    overwrite: bool,
) -> None:  # fmt: skip
    checksums = CHECKSUMS[name]
    for part in parts or ():
        if part not in checksums:
            raise UserError(f"{name} has no part {part}. {nearest(part, checksums)}")
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts or checksums:
        splits = ["train", "test"] if name == "an4" else [part]
        manifests = [folder / f"{split}.jsonl" for split in splits]
        outputs.check(manifests, overwrite)
        if overwrite or not all(map(Path.exists, manifests)):
            archive = (archives or folder) / f"{part}.tar.gz"
            address = f"{(url or _URLS[name]).rstrip('/')}/{archive.name}"
            _fetch(address, archive, checksums[part], may_download=not archives)
            _unpack(archive, folder)
            for split, path in zip(splits, manifests, strict=True):
                books = folder / "LibriSpeech" / part
                rows = _an4(folder, split) if name == "an4" else convert.rows(books)
                manifest.write(path, (_record(row, folder) for row in rows))
        print(*manifests, sep="\n")
