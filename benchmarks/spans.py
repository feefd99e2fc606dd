"""bert-base-NER on WikiGold and DistilBERT on XQuAD, each within a drop of 0.01.

python -m benchmarks.spans tagger [--minutes 15] [--out FOLDER]
python -m benchmarks.spans reader
"""

from benchmarks.text_rows import arguments, beside_dynamic_int8, dataset

CASES = {
    "tagger": ("dslim/bert-base-NER", "wikigold.zip"),
    "reader": ("distilbert/distilbert-base-cased-distilled-squad", "xquad.zip"),
}

if __name__ == "__main__":
    given = arguments(__doc__, [*CASES])
    name, file = CASES[given.case]
    beside_dynamic_int8(given.model or name, dataset(file, given.samples), given)
