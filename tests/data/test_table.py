import pytest

from secateur.data.loading import load_dataset
from secateur.spec.errors import InvalidDatasetError
from tests.data.saving import PETS, PETS_SEEN, flat, seen, zipped

IMAGES = {f"images/{level}.png": flat(level) for level in range(1, 5)}
LABELS = {1: "cat", 2: "émeu", 3: "cat", 4: "émeu"}
CLEAN = "file,label\n1.png,cat\n2.png,émeu\n3.png,cat\n4.png,émeu\n"
ROWS = CLEAN.split("\n", 1)[1]

SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces around": CLEAN.replace(",", " , "),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "title and total": f"Pets, second batch\nExported in May\n\n{CLEAN}Total,4\n",
    "header case": "File Name,LABEL\n" + ROWS,
    "no header": ROWS,
    "unknown headings": "Bild,Tierart\n" + ROWS,
    "quotes": "".join(f'"{line}"\n'.replace(",", '","') for line in CLEAN.splitlines()),
    "header twice": CLEAN + CLEAN,
    "no extensions": CLEAN.replace(".png", ""),
    "paths": CLEAN.replace("\n", "\nC:\\pets\\images\\", 4),
    "label case": CLEAN.replace("3.png,cat", "3.png,Cat"),
    "index": ",class,w,image\n1,cat,8,3.png\n2,cat,8,1.png\n3,émeu,8,2.png\n4,émeu,8,4.png",
}


def load(tmp_path, table, images=IMAGES, **options):
    table = table if isinstance(table, bytes) else table.encode()
    return load_dataset(zipped(tmp_path, images | {"labels.csv": table}), test_share=1, **options)


@pytest.mark.parametrize("saved", SAVED_AS)
def test_the_same_labels_however_the_table_is_saved(tmp_path, saved):
    dataset = load(tmp_path, SAVED_AS[saved])
    assert seen(dataset) == {"test": LABELS}
    assert dataset.summary.skipped == {}


def test_numbers_as_spreadsheets_write_them(tmp_path):
    dataset = load(tmp_path, "id;label\n01;2\n2,0;2,0\n3;1.0E+01\n4;\uff10\uff12\n")
    assert seen(dataset) == {"test": {1: "2", 2: "2", 3: "10", 4: "2"}}


def test_one_word_among_numbers_is_refused(tmp_path):
    images = {f"{level}.png": flat(level) for level in range(12)}
    table = "".join(f"{name},{'about 1' if name == '4.png' else 1}\n" for name in images)
    with pytest.raises(InvalidDatasetError, match=r"labels\.csv line 5 has 'about 1'"):
        load(tmp_path, table, images)


def test_what_is_left_out_is_counted(tmp_path):
    dataset = load(tmp_path, "file,label\n9.png,cat\n1.png,cat\n2.png,N/A\n3.png,dog\n")
    assert seen(dataset) == {"test": {1: "cat", 3: "dog"}}
    assert dataset.summary.skipped == {"rows with no image": 1, "images with no label": 2}


def test_splits_from_a_column_or_from_the_tables_names(tmp_path):
    expected = {"train": {1: "a", 2: "b"}, "val": {3: "b", 4: "a"}}
    column = "file,set,kind\n1.png,train,a\n2.png,Training,b\n3.png,valid,b\n4.png,val,a\n"
    assert seen(load(tmp_path, column)) == expected
    tables = {"train.csv": b"1.png,a\n2.png,b", "validation.csv": b"3.png,b\n4.png,a"}
    assert seen(load_dataset(zipped(tmp_path, IMAGES | tables))) == expected


def test_a_table_in_each_splits_folder_means_the_images_there(tmp_path):
    files = {
        "train/1.png": flat(1),
        "train/labels.csv": b"file,label\n1.png,a",
        "test/1.png": flat(2),
        "test/labels.csv": b"file,label\n1.png,b",
        "sample_submission.csv": b"file,label\n1.png,a",
    }
    assert seen(load_dataset(zipped(tmp_path, files))) == {"train": {1: "a"}, "test": {2: "b"}}


def test_a_table_of_other_facts_leaves_class_folders_in_charge(tmp_path):
    facts = "file,licence\n" + "".join(f"{name},CC0\n" for name in PETS)
    assert (
        seen(load_dataset(zipped(tmp_path, PETS | {"metadata.csv": facts.encode()}))) == PETS_SEEN
    )


def test_a_test_table_with_other_facts_gives_no_labels(tmp_path):
    tables = {
        "train.csv": b"id,age,class_id,class_name\n1,3,0,a\n2,3,1,b",
        "test.csv": b"id,age\n3,5\n4,6",
    }
    files = {f"my test/{name}": data for name, data in (IMAGES | tables).items()}
    assert seen(load_dataset(zipped(tmp_path, files), test_share=1)) == {"test": {1: "0", 2: "1"}}


def test_a_stated_column(tmp_path):
    table = "file,age,breed\n1.png,3,pug\n2.png,3,collie\n"
    assert seen(load(tmp_path, table, label_column="Breed")) == {"test": {1: "pug", 2: "collie"}}
    with pytest.raises(InvalidDatasetError, match="did you mean 'breed'"):
        load(tmp_path, table, label_column="bread")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,age,breed\n1.png,3,pug\n2.png,3,collie\n", "'age', 'breed'.*label_column"),
        (CLEAN + "1.png,dog\n", "line 2.*line 6"),
        (CLEAN.replace("3.png,cat", "3.png,cat, tabby"), "line 4 has more than 2 cells"),
        (CLEAN.replace("1.png,cat", '1.png,"cat'), "close its quote"),
        (CLEAN.replace(".png", ".jpg"), "gives no image a label"),
        ("file,label\n1.png,\n2.png,#DIV/0!\n", "gives no image a label"),
        ("file,label,split\n1.png,a,A\n2.png,a,B\n", "line 2 has the split 'A'"),
        ("file,label\n", "gives no image a label"),
        ("file,label,split\n1.png,a,train\n2.png,a,test\n3.png,a,later\n", "line 4.*'later'"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, table, message):
    with pytest.raises(InvalidDatasetError, match=message):
        load(tmp_path, table)


def test_a_name_never_finds_the_wrong_image(tmp_path):
    images = {"a/1.png": flat(1), "b/1.png": flat(2), "b/2.png": flat(3)}
    with pytest.raises(InvalidDatasetError, match="fits several images"):
        load(tmp_path, "file,label\n1.png,x\n", images)
    assert seen(load(tmp_path, "file,label\na/1.png,x\na/2.png,y\n", images)) == {"test": {1: "x"}}
