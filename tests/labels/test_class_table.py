import json

import pytest

from mmseg_volo import UserError
from mmseg_volo_lite.labels.class_records import Entry
from mmseg_volo_lite.labels.class_table import read_class_table

NAMES = ["soil", "crop row", "herbe é 2"]
COLOURS = [(0, 0, 0), (200, 30, 10), (20, 90, 250)]
VALUES = [0, 5, 9]


def rows(pattern):
    return "".join(
        pattern.format(n=n, v=v, r=r, g=g, b=b, hex=f"#{r:02x}{g:02x}{b:02x}") + "\n"
        for n, v, (r, g, b) in zip(NAMES, VALUES, COLOURS)
    )


def read(tmp_path, text, name="classes.txt", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_class_table(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "has"),
    [
        (rows("{n}"), ""),
        ("name\n" + rows('"{n}"'), ""),
        ("__ignore__\n" + rows("{n}\r\n"), ""),
        (", ".join(NAMES), ""),
        (json.dumps(NAMES), ""),
        (rows("{v} {n}"), "value"),
        (rows("{v}: {n}"), "value"),
        (rows("{n}={v}"), "value"),
        ("class_name,mask_value\n" + rows("{n},{v}"), "value"),
        ("Code du sol;Occupation\n" + rows("{v};{n}"), "value"),
        ("Label,Meaning\n" + rows("{v},{n}"), "value"),
        (json.dumps([dict(name=n, trainId=v) for n, v in zip(NAMES, VALUES)]), "value"),
        (rows("{n}:{r},{g},{b}:head,hand:walking"), "colour"),
        (rows("{v} {n} {r} {g} {b} 255"), "value colour"),
        (rows("{v} {r} {g} {b} 255 {n}"), "value colour"),
        ("Pixel Value, Class\n" + rows("{v}, {n}"), "value"),
        (json.dumps(dict(zip(NAMES, VALUES))), "value"),
        (json.dumps(dict(id2label=dict(zip(VALUES, NAMES)))), "value"),
        (rows("{r} {g} {b}\t\t{n}"), "colour"),
        (rows("{n},{r},{g},{b}"), "colour"),
        (rows("{r} {g} {b}\t{n}\ta remark").replace("crop ", "crop\xa0"), "colour"),
        ("name,r,g,b\n" + rows("{n},{r:.2E},{g}.0,{b}"), "colour"),
        (rows("{n},{r},{g},{b},255"), "colour"),
        (rows("{n}: ({r}, {g}, {b})"), "colour"),
        (rows("{hex} {n}"), "colour"),
        ("# label:color_rgb:parts:actions\n" + rows("{n}:{r},{g},{b}::"), "colour"),
        ("\ufeffsep=;\nB;G;R;Name\n" + rows("{b};{g};{r};{n}") + ";;;\n", "colour"),
        ("My classes\n\nname,r,g,b\n" + rows("{n},{r},{g},{b}"), "colour"),
        ("name,color\n" + rows('{n},"{r},{g},{b}"'), "colour"),
        (json.dumps(dict(classes=NAMES, palette=COLOURS)), "colour"),
        (rows("{v},{n},{r},{g},{b}"), "value colour"),
        (rows('{v} {r} {g} {b} 1 1 1 "{n}"'), "value colour"),
        ("id\tname\thex\n" + rows("{v}\t{n}\t{hex}"), "value colour"),
    ],
)
def test_layouts(text, has, tmp_path):
    want = [
        Entry(name, value if "value" in has else None, colour if "colour" in has else None)
        for name, value, colour in zip(NAMES, VALUES, COLOURS)
    ]
    assert read(tmp_path, text) == want


def test_yaml_utf_16_and_numbered_names(tmp_path):
    assert read(tmp_path, "names:\n  0: no\n  1: on\n", "a.yaml") == [
        Entry("no", 0),
        Entry("on", 1),
    ]
    assert read(tmp_path, rows("{n}"), encoding="utf-16") == [*map(Entry, NAMES)]
    assert read(tmp_path, "zone 1\nzone 2") == [Entry("zone 1"), Entry("zone 2")]


def test_no_row_is_lost_or_made_up(tmp_path):
    assert read(tmp_path, "title\ntext") == [Entry("title"), Entry("text")]
    assert read(tmp_path, "category\ntitle\ntext") == [Entry("title"), Entry("text")]
    assert read(tmp_path, 'id,name\n1,"a\nb"\n2,c') == [Entry("a b", 1), Entry("c", 2)]
    assert read(tmp_path, "#1 grade\nreject") == [Entry("#1 grade"), Entry("reject")]
    assert read(tmp_path, "5 a\n1 b\n2 b") == [Entry("a", 5), Entry("b", 1), Entry("b", 2)]
    assert read(tmp_path, "id,name,mask value\n1,a,0\n2,b,9") == [Entry("a", 0), Entry("b", 9)]
    with pytest.raises(UserError, match="'1' twice"):
        read(tmp_path, "names:\n  0: a\n  1: b\n  1: c\n", "a.yaml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no classes"),
        ("a\nb\na", "'a' twice"),
        ("name,x,y\na,1,2\nb,3,4", "x or y"),
        ("r,g,b\n0,0,0\n1,2,3", "class names"),
        ("a,1,2,3\nb,4,5,6\nc,7", "c,7"),
        ("a,1,2,300\nb,0,0,0", "300"),
        ("é\nb", "UTF-8"),
        ("value,class\n2,box\n0,ground\nn/a,unlabelled", "n/a"),
        ("Nummer;Klasse\n2;box\n0;ground\n3-5;plant", "3-5"),
        ("0,ground\nn/a,unlabelled\n1,disc\n2,box", "n/a"),
        ("value,name\n#REF!,ground\n1,disc\n2,box", "#REF!"),
        ("value\n0\n5", "class names"),
        ("ground,\ndisc,1\nbox,2", "ground"),
        ("a\t2\tremark\nb\t1\tremark", "header"),
        ("name,value,value\na,0,1\nb,1,0", "two columns"),
        ('{"a": 0, "b": 1, "a": 2}', "'a' twice"),
        ('[["a", 1], ["b", 0]]', "no class name"),
        ('{"classes": ["a", "b"], "palette": [[1, 2, 3]]}', "no colour for 'b'"),
    ],
)
def test_faults_are_named(text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text, encoding="latin-1")
