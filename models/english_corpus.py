"""Rebuild the corpus of `dat-text` and `transformer-text`: python models/english_corpus.py

The texts are in the public domain. They come from three corpora of NLTK (Bird, Klein and Loper, 2009): its selection
from Project Gutenberg, and the State of the Union and inaugural addresses that Kathleen Ahrens compiled from C-SPAN.
The script reads conda-forge's archive of NLTK's data, which never changes, and is a download of 500 MB.
"""

import hashlib
import re
import tarfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

ARCHIVE = "https://conda.anaconda.org/conda-forge/linux-64/nltk_data-2022.05.27-ha770c72_0.tar.bz2"
CHECKSUM = "a07e459a0bac11a07d0b1b18b05e5729aa528c99baf085fe68d5fbf496de46be"  # of english.csv
FOLDER = Path(__file__).parent
HELD_OUT_SAMPLE = FOLDER.parent / "notebooks" / "english-held-out.csv"
SAMPLED_PASSAGES = 100

# Shakespeare is left out, because these copies have the spelling of 1623.
WANTED_FILE = re.compile(r"corpora/((?:gutenberg|state_union|inaugural)/(?!shakespeare).+)\.txt$")
PASSAGE = re.compile(r"""\S.{2000,}?[.!?]["']?(?=\s)""", re.DOTALL)  # it ends with a sentence
PLAIN_MARKS = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "—": "--", "_": None, "\r": None})


def downloaded_texts() -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each book and speech."""
    with urllib.request.urlopen(ARCHIVE) as response, tarfile.open(fileobj=response, mode="r|bz2") as archive:
        for member in archive:
            wanted = WANTED_FILE.search(member.name)
            if wanted:
                yield wanted[1], archive.extractfile(member).read()


def cleaned(name: str, content: bytes) -> str:
    """Return a text in ASCII, with one line for each paragraph."""
    text = content.decode(errors="replace").translate(PLAIN_MARKS)
    text = re.sub(r"[^\n -~]", " ", text)
    text = text.partition("End of Project Gutenberg")[0]  # the small print that follows one book
    text = re.sub(r"\b\d+:\d+\b", "", text)  # the numbers of verses
    is_wrapped = name.startswith("gutenberg")
    paragraphs = re.split(r"\n\s*\n" if is_wrapped else r"\n", text)
    return "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.strip())


def shuffled_passages(texts: dict[str, bytes]) -> pd.DataFrame:
    """Cut the texts into passages. Training holds out the last rows, which the shuffle makes a sample of all texts."""
    rows = []
    for name, content in texts.items():
        for passage in PASSAGE.findall(cleaned(name, content)):
            rows.append({"source": name, "text": passage})
    rows.sort(key=lambda row: hashlib.sha256(row["text"].encode()).digest())
    return pd.DataFrame(rows)


def main() -> None:
    passages = shuffled_passages(dict(downloaded_texts()))
    table = passages.to_csv(index=False, lineterminator="\n").encode()
    if hashlib.sha256(table).hexdigest() != CHECKSUM:
        raise SystemExit("The download did not give the corpus that the bundled models were trained on.")
    (FOLDER / "english.csv").write_bytes(table)
    passages.tail(SAMPLED_PASSAGES).to_csv(HELD_OUT_SAMPLE, index=False, lineterminator="\n")
    print(f"Wrote {len(passages):,} passages to {FOLDER / 'english.csv'}.")


if __name__ == "__main__":
    main()
